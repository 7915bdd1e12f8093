//! Settings that enable or configure single features.

use std::path::PathBuf;

use super::reader::Reader;
use super::{Logins, collections, registries, values};

#[derive(Debug, Clone, PartialEq)]
pub struct Features {
    pub logins: Logins,
    pub awslogs_execution_role: bool,
    pub firelens_async: bool,
    pub metadata_file: bool,
    /// Advertised as given, except for `efsAuth`, which needs the mount helper.
    pub volume_capabilities: Vec<String>,
    pub ebs: bool,
    pub gpus: bool,
    pub nvidia_runtime: String,
    pub neuron: bool,
    pub gmsa: Gmsa,
    pub json_file_limit: Option<JsonFileLimit>,
}

/// For a container whose `json-file` log has no limit of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JsonFileLimit {
    pub bytes_per_file: u64,
    pub files: u32,
}

impl JsonFileLimit {
    fn read(r: &mut Reader) -> Option<Self> {
        let files = r.get_or("ECSD_JSON_FILE_MAX_FILES", "2", values::number(1..=1000));
        Some(Self { bytes_per_file: r.get("ECSD_JSON_FILE_MAX_SIZE", values::bytes)?, files })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Gmsa {
    pub is_enabled: bool,
    /// The socket of credentials-fetcher.
    pub socket: PathBuf,
    /// Whether the settings say that credentials-fetcher has an identity of its own in the domain.
    pub has_host_identity: bool,
}

impl Gmsa {
    fn read(r: &mut Reader) -> Self {
        const DEFAULT_SOCKET: &str = "/var/credentials-fetcher/socket/credentials_fetcher.sock";
        let socket = |text: &str| values::host_path(text.strip_prefix("unix://").unwrap_or(text));
        let named = r.get("CREDENTIALS_FETCHER_HOST", socket);
        // Despite its name, this is the socket too.
        let fallback = r.get_or("CREDENTIALS_FETCHER_HOST_DIR", DEFAULT_SOCKET, socket);
        let secret = r.get("CREDENTIALS_FETCHER_SECRET_NAME_FOR_DOMAINLESS_GMSA", values::secret);
        Self {
            is_enabled: r.flag("ECS_GMSA_SUPPORTED", false),
            socket: named.unwrap_or(fallback),
            has_host_identity: r.flag("ECS_DOMAIN_JOINED_LINUX_INSTANCE", false)
                || secret.is_some(),
        }
    }
}

impl Features {
    pub(super) fn read(r: &mut Reader, is_external: bool) -> Self {
        Self {
            logins: registries::read(r),
            awslogs_execution_role: r.flag("ECS_ENABLE_AWSLOGS_EXECUTIONROLE_OVERRIDE", true),
            firelens_async: r.flag("ECS_ENABLE_FIRELENS_ASYNC", true),
            metadata_file: r.flag("ECS_ENABLE_CONTAINER_METADATA", false),
            volume_capabilities: r.get_or(
                "ECS_VOLUME_PLUGIN_CAPABILITIES",
                r#"["efsAuth"]"#,
                collections::list,
            ),
            ebs: r.flag("ECS_EBSTA_SUPPORTED", true) && !is_external,
            gpus: r.flag("ECS_ENABLE_GPU_SUPPORT", false),
            nvidia_runtime: r.get_or("ECS_NVIDIA_RUNTIME", "nvidia", values::text),
            neuron: r.flag("ECS_ENABLE_INF_SUPPORT", false),
            gmsa: Gmsa::read(r),
            json_file_limit: JsonFileLimit::read(r),
        }
    }
}
