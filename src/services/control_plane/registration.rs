//! Joining a cluster, or confirming that the host is still in it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aws_credential_types::provider::error::CredentialsError;

use crate::domain::config::{self, Cluster};
use crate::domain::identity::{Identity, Placement};
use crate::domain::task::Capacity;
use crate::domain::util::{Backoff, error_chain};
use crate::features::Capability;
use crate::health::{Cause, ConditionHandle, Outage};
use crate::platform::aws::{Aws, AwsError, Ecs, Imds, ImdsError, Instance, Registration};
use crate::platform::logging::id;

const FAILURE_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(500), Duration::from_secs(15), 2.0);
/// A whole fleet may be starting at once, and AWS has asked it to slow down.
const OVERLOAD_BACKOFF: Backoff =
    Backoff::new(Duration::from_secs(3), Duration::from_secs(192), 2.0);

/// A permanent registration failure.
#[derive(Debug, thiserror::Error)]
pub enum RegistrationError {
    #[error("ECS refuses to register this host in cluster {0} ({1}); correct /etc/ecs/ecs.config")]
    New(Cluster, AwsError),
    #[error(
        "ECS refuses to register {0} again ({1}); to register as a new instance, delete agent.db in the data directory"
    )]
    Again(String, AwsError),
    #[error("ECS dropped or changed the attribute {0}; correct ECS_INSTANCE_ATTRIBUTES")]
    Attribute(String),
}

#[derive(Debug, thiserror::Error)]
enum AttemptError {
    #[error(transparent)]
    Imds(#[from] ImdsError),
    #[error("cannot get the instance's credentials")]
    Credentials(#[source] CredentialsError),
    #[error(transparent)]
    Ecs(#[from] AwsError),
    #[error("cannot read the EC2 instance's tags, which requires ec2:DescribeTags")]
    Tags(#[source] AwsError),
}

impl AttemptError {
    fn cause(&self) -> Cause {
        match self {
            Self::Ecs(error) => error.into(),
            Self::Tags(_) => Cause::Ec2TagsUnreadable,
            Self::Imds(_) | Self::Credentials(_) => Cause::Other,
        }
    }
}

pub struct Registrar {
    pub config: config::Instance,
    pub placement: Placement,
    pub capacity: Capacity,
    pub capabilities: Vec<Capability>,
    pub detailed_os: String,
    pub ecs: Ecs,
    pub imds: Option<Arc<Imds>>,
    pub aws: Aws,
    pub starting: ConditionHandle,
}

impl Registrar {
    /// Retries every transient failure.
    pub async fn register(
        &self,
        saved: Option<&Identity>,
    ) -> Result<(Identity, Instance), RegistrationError> {
        let mut request = self.request(saved);
        self.starting
            .set(format!("Waiting for ECS to register this host in cluster {}", request.cluster));
        let mut outage = Outage::new(&self.starting, "registration", FAILURE_BACKOFF);
        let mut overload = OVERLOAD_BACKOFF;
        // IMDS is on this host, and its failures say nothing about how busy ECS is.
        let mut imds_backoff = Outage::LOCAL_BACKOFF;
        let reply = loop {
            match self.attempt(&mut request).await {
                Ok(reply) => break reply,
                // ECS limits the number of attributes. Registering matters more than those for ecsd's labels.
                Err(AttemptError::Ecs(error))
                    if may_be_about_attributes(&error)
                        && request.attributes.keys().any(|it| Capability::is_for_label(it)) =>
                {
                    tracing::warn!(
                        "ECS refused the registration ({error}); trying without the attributes for x-ecsd labels"
                    );
                    request.attributes.retain(|name, _| !Capability::is_for_label(name));
                    request.client_token = uuid::Uuid::new_v4().to_string();
                }
                Err(AttemptError::Ecs(error)) if is_permanent(&error) => {
                    return Err(match request.instance_arn {
                        Some(arn) => RegistrationError::Again(arn, error),
                        None => RegistrationError::New(request.cluster, error),
                    });
                }
                Err(
                    ref failure @ (AttemptError::Ecs(ref error) | AttemptError::Tags(ref error)),
                ) if error.is_overload() => {
                    outage.show(&error_chain(failure));
                    tokio::time::sleep(overload.next_delay()).await;
                }
                Err(failure @ (AttemptError::Imds(_) | AttemptError::Credentials(_))) => {
                    outage.show(&error_chain(&failure));
                    tokio::time::sleep(imds_backoff.next_delay()).await;
                }
                Err(failure) => {
                    outage.show_cause(failure.cause(), &error_chain(&failure));
                    outage.wait().await;
                }
            }
        };
        let echoed = |name| reply.attributes.get(name).map_or("", String::as_str);
        if let Some((name, _)) = request
            .attributes
            .iter()
            .filter(|(name, _)| !Capability::is_for_label(name))
            .find(|(name, value)| echoed(name.as_str()) != value.as_deref().unwrap_or_default())
        {
            return Err(RegistrationError::Attribute(name.clone()));
        }
        tracing::info!(
            message_id = id::REGISTERED,
            "Registered in cluster {} as {}",
            request.cluster,
            reply.arn
        );
        let earlier = saved.iter().flat_map(|identity| &identity.configured_attributes);
        let configured = self.config.attributes.keys().chain(earlier);
        let identity = Identity {
            configured_attributes: configured
                .filter(|&it| reply.attributes.contains_key(it))
                .cloned()
                .collect(),
            cluster: request.cluster,
            zone: reply.attributes.get("ecs.availability-zone").cloned(),
            instance_arn: reply.arn.clone(),
            placement: self.placement.clone(),
        };
        Ok((identity, reply))
    }

    fn request(&self, saved: Option<&Identity>) -> Registration {
        let mut attributes: BTreeMap<_, _> =
            self.capabilities.iter().map(|it| (it.name.clone(), it.value.clone())).collect();
        let os = [
            ("ecs.os-type", "linux"),
            ("ecs.os-family", "LINUX"),
            ("ecs.os-type-detailed", &self.detailed_os),
        ];
        attributes.extend(os.map(|(name, value)| (name.to_owned(), Some(value.to_owned()))));
        // On EC2, ECS determines the architecture itself.
        if self.config.is_external {
            let architecture =
                if cfg!(target_arch = "aarch64") { "arm64" } else { std::env::consts::ARCH };
            attributes.insert("ecs.cpu-architecture".to_owned(), Some(architecture.to_owned()));
        }
        // Sent only once, so that a restart does not undo what the operator has since set through the API.
        if saved.is_none() {
            attributes.extend(
                self.config
                    .attributes
                    .iter()
                    .map(|(name, value)| (name.clone(), Some(value.clone()))),
            );
        }
        let cluster = saved.map(|identity| &identity.cluster).or(self.config.cluster.as_ref());
        Registration {
            cluster: cluster.cloned().unwrap_or_else(|| Cluster::new("default")),
            instance_arn: saved.map(|identity| identity.instance_arn.clone()),
            client_token: uuid::Uuid::new_v4().to_string(),
            identity_document: String::new(),
            identity_signature: String::new(),
            cpu_units: self.capacity.cpu_units,
            memory_mib: self.capacity.memory_mib,
            reserved_tcp_ports: self.config.reserved_tcp_ports.clone(),
            reserved_udp_ports: self.config.reserved_udp_ports.clone(),
            attributes,
            tags: self.config.tags.clone(),
            gpus: self.capacity.gpus.clone(),
        }
    }

    async fn add_ec2_tags(&self, request: &mut Registration) -> Result<(), AttemptError> {
        if let (true, Some(id)) = (self.config.propagates_tags, &self.placement.ec2_instance_id) {
            let mut tags = self.aws.ec2_tags(id).await.map_err(AttemptError::Tags)?;
            // ECS rejects the whole registration if a tag has the reserved `aws:` prefix.
            let is_reserved = |text: &str| text.to_lowercase().starts_with("aws:");
            tags.retain(|key, value| !is_reserved(key) && !is_reserved(value));
            tags.extend(self.config.tags.clone());
            request.tags = tags;
        }
        Ok(())
    }

    async fn attempt(&self, request: &mut Registration) -> Result<Instance, AttemptError> {
        if let Some(imds) = &self.imds
            && let Err(error) = add_identity_document(imds, request).await
        {
            // An IMDS that has forgotten our token has usually rotated the keys as well.
            self.aws.credentials.invalidate().await;
            return Err(error.into());
        }
        if self.imds.is_some() {
            self.aws.credentials.get().await.map_err(AttemptError::Credentials)?;
        }
        match self.add_ec2_tags(request).await {
            // ECS has the tags from the first registration, and running tasks should not wait for them.
            Err(failure) if request.instance_arn.is_some() => {
                tracing::warn!("{}", error_chain(&failure))
            }
            result => result?,
        }
        match self.ecs.register(request).await {
            // A cluster that the operator named is never created: the name may be a typo.
            Err(error)
                if error.is_unknown_cluster()
                    && self.config.cluster.is_none()
                    && request.instance_arn.is_none() =>
            {
                self.ecs.create_cluster(&request.cluster).await?;
                Ok(self.ecs.register(request).await?)
            }
            other => Ok(other?),
        }
    }
}

async fn add_identity_document(imds: &Imds, request: &mut Registration) -> Result<(), ImdsError> {
    request.identity_document = imds.get("dynamic/instance-identity/document").await?;
    request.identity_signature = imds.get("dynamic/instance-identity/signature").await?;
    if let Some(outpost) = imds.optional("meta-data/outpost-arn").await? {
        request.attributes.insert("ecs.outpost-arn".to_owned(), Some(outpost));
    }
    Ok(())
}

/// A missing cluster or permission is transient: a stack may still be creating it.
fn is_permanent(error: &AwsError) -> bool {
    (error.is_invalid() || error.is("ClientException") || error.is("InactiveInstanceException"))
        && !error.is_unknown_cluster()
}

fn may_be_about_attributes(error: &AwsError) -> bool {
    is_permanent(error)
        || error.is("AttributeLimitExceededException")
        || error.is("LimitExceededException")
}
