//! The AWS SDK's variables and the proxy settings, which can also be set in the settings files.

use std::path::PathBuf;

use super::reader::Reader;
use super::values::{self, ParsedValue};
use super::{HostFacts, keys, values::url};
use crate::domain::util::Secret;

#[derive(Debug, Clone, PartialEq)]
pub struct Aws {
    /// Overrides the instance's own region.
    pub region: Option<String>,
    /// Used only on a host without instance metadata.
    pub fallback_region: Option<String>,
    /// `None` if instance metadata is disabled.
    pub imds_endpoint: Option<String>,
    pub endpoints: Endpoints,
    pub is_ipv6_only: bool,
    pub is_kernel_in_fips_mode: bool,
    pub use_fips: bool,
    pub use_dual_stack: bool,
    pub roots: Roots,
    pub proxy: Option<Proxy>,
    pub keys: Option<StaticKeys>,
    pub profile: Option<String>,
    pub config_file: Option<PathBuf>,
    pub credentials_file: Option<PathBuf>,
    pub web_identity: Option<WebIdentity>,
}

/// Where the trusted certificates are.
#[derive(Debug, Clone, PartialEq)]
pub struct Roots {
    /// Replaces the system's bundle.
    pub file: Option<PathBuf>,
    /// Replaces the system's directories.
    pub directories: Option<Vec<PathBuf>>,
    /// Additional certificates.
    pub bundle: Option<PathBuf>,
}

/// Overrides of the AWS service endpoints.
#[derive(Debug, Clone, PartialEq)]
pub struct Endpoints {
    pub auto_scaling: Option<String>,
    pub ec2: Option<String>,
    pub ecr: Option<String>,
    pub ecs: Option<String>,
    pub s3: Option<String>,
    pub secrets_manager: Option<String>,
    pub ssm: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Proxy {
    /// May hold a user and password.
    pub url: Secret,
    /// Destinations to reach directly, comma-separated.
    pub bypass: String,
}

impl Proxy {
    /// The entries of `bypass` that apply to a port, as plain domains, addresses and networks.
    pub fn exemptions_for(&self, port: u16) -> String {
        let plain = |entry: &str| {
            let (host, only_port) = match entry.rsplit_once(':') {
                // Without brackets, that may be the last part of an IPv6 address.
                Some((host, port)) if !host.contains(':') || host.ends_with(']') => {
                    (host, Some(port))
                }
                _ => (entry, None),
            };
            let host = host.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(host);
            let applies = only_port.is_none_or(|only| only.parse() == Ok(port));
            applies.then(|| host.trim_matches(['[', ']']).to_lowercase())
        };
        self.bypass.split(',').map(str::trim).filter_map(plain).collect::<Vec<_>>().join(",")
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct StaticKeys {
    pub id: String,
    pub secret: Secret,
    pub token: Option<Secret>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct WebIdentity {
    pub token_file: PathBuf,
    pub role_arn: String,
    pub session_name: String,
}

impl Aws {
    pub(super) fn read(r: &mut Reader, is_external: bool, facts: HostFacts) -> Self {
        let is_ipv6_only = r
            .get(
                "ECS_INSTANCE_IP_COMPATIBILITY",
                values::one_of(&[("ipv4", false), ("ipv6", true)]),
            )
            .unwrap_or(facts.has_only_ipv6_routes);
        let alternate_profile = r.get("ECS_ALTERNATE_CREDENTIAL_PROFILE", values::text);
        let profile = r.get("AWS_PROFILE", values::text);
        Self {
            region: r.get(keys::REGION, values::region),
            fallback_region: r.get("AWS_REGION", values::region),
            imds_endpoint: imds_endpoint(r).filter(|_| !is_external),
            endpoints: endpoints(r),
            is_ipv6_only,
            is_kernel_in_fips_mode: facts.is_kernel_in_fips_mode,
            use_fips: r.flag("AWS_USE_FIPS_ENDPOINT", false),
            use_dual_stack: r.flag("AWS_USE_DUALSTACK_ENDPOINT", false) || is_ipv6_only,
            roots: roots(r),
            proxy: proxy(r),
            keys: static_keys(r),
            profile: alternate_profile.filter(|_| is_external).or(profile),
            config_file: r.get("AWS_CONFIG_FILE", values::host_path),
            credentials_file: r.get("AWS_SHARED_CREDENTIALS_FILE", values::host_path),
            web_identity: web_identity(r),
        }
    }
}

fn roots(r: &mut Reader) -> Roots {
    let directories = |text: &str| {
        let paths = text.split(':').filter(|path| !path.is_empty()).map(values::host_path);
        let paths: Vec<_> = paths.collect::<Result<_, _>>()?;
        let (value, warnings): (Vec<_>, Vec<_>) =
            paths.into_iter().map(|it| (it.value, it.warning)).unzip();
        Ok(ParsedValue { value, warning: warnings.into_iter().flatten().next() })
    };
    Roots {
        file: r.get("SSL_CERT_FILE", values::host_path),
        directories: r.get("SSL_CERT_DIR", directories),
        bundle: r.get("AWS_CA_BUNDLE", values::host_path),
    }
}

fn endpoints(r: &mut Reader) -> Endpoints {
    let (for_all, backend) =
        (r.get("AWS_ENDPOINT_URL", url("https")), r.get("ECS_BACKEND_HOST", url("https")));
    let mut own = |key| r.get(key, url("https")).or_else(|| for_all.clone());
    Endpoints {
        auto_scaling: own("AWS_ENDPOINT_URL_AUTO_SCALING"),
        ec2: own("AWS_ENDPOINT_URL_EC2"),
        ecr: own("AWS_ENDPOINT_URL_ECR"),
        ecs: backend.or_else(|| own("AWS_ENDPOINT_URL_ECS")),
        s3: own("AWS_ENDPOINT_URL_S3"),
        secrets_manager: own("AWS_ENDPOINT_URL_SECRETS_MANAGER"),
        ssm: own("AWS_ENDPOINT_URL_SSM"),
    }
}

fn imds_endpoint(r: &mut Reader) -> Option<String> {
    const BY_MODE: &[(&str, &str)] =
        &[("IPv4", "http://169.254.169.254"), ("IPv6", "http://[fd00:ec2::254]")];
    let standard =
        r.get_or("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "IPv4", values::one_of(BY_MODE));
    let endpoint = r
        .get("AWS_EC2_METADATA_SERVICE_ENDPOINT", url("http"))
        .unwrap_or_else(|| standard.to_owned());
    (!r.flag("AWS_EC2_METADATA_DISABLED", false)).then_some(endpoint)
}

/// AWS documents `HTTP_PROXY` alone for the agent, though all of its traffic is TLS.
fn proxy(r: &mut Reader) -> Option<Proxy> {
    const NEVER_PROXIED: &str = "localhost,127.0.0.0/8,::1,169.254.169.254,169.254.170.2";
    let secret_url = |text: &str| {
        if text.to_lowercase().starts_with("https://") {
            return Err(
                "HTTPS connections to a proxy are not supported; write http://host:port".into()
            );
        }
        url("http")(text).map(|ParsedValue { value, warning }| ParsedValue {
            value: Secret::new(value),
            warning,
        })
    };
    let url = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"]
        .into_iter()
        .find_map(|key| r.get(key, secret_url))?;
    let bypass = ["NO_PROXY", "no_proxy"].into_iter().find_map(|key| r.get(key, values::text));
    Some(Proxy {
        url,
        bypass: bypass.map_or(NEVER_PROXIED.to_owned(), |list| format!("{list},{NEVER_PROXIED}")),
    })
}

fn static_keys(r: &mut Reader) -> Option<StaticKeys> {
    let (id, secret) =
        r.both(("AWS_ACCESS_KEY_ID", values::text), ("AWS_SECRET_ACCESS_KEY", values::secret))?;
    Some(StaticKeys { id, secret, token: r.get("AWS_SESSION_TOKEN", values::secret) })
}

fn web_identity(r: &mut Reader) -> Option<WebIdentity> {
    let (token_file, role_arn) =
        r.both(("AWS_WEB_IDENTITY_TOKEN_FILE", values::host_path), ("AWS_ROLE_ARN", values::text))?;
    let session_name = r.get_or("AWS_ROLE_SESSION_NAME", "ecsd", values::text);
    Some(WebIdentity { token_file, role_arn, session_name })
}
