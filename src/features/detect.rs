//! Builds the list of features at start-up, detecting which of them this host supports.

use std::error::Error;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::pause::{Pause, PauseError};
use super::saved_state::SavedState;
use super::*;
use crate::domain::config::{Config, FeatureMode};
use crate::domain::gpu::GpuReport;
use crate::domain::identity::Placement;
use crate::health::{Conditions, FeatureMetrics, Heartbeats};
use crate::platform::aws::{Aws, Ecs, Imds};
use crate::platform::docker::{Docker, DockerError};
use crate::platform::systemd::Manager;
use crate::state::{CredentialStore, TaskRegistry};

/// What features are built from.
pub struct FeatureContext<'a> {
    pub config: &'a Config,
    pub placement: &'a Placement,
    pub docker: &'a Docker,
    pub systemd: &'a Manager,
    pub aws: &'a Aws,
    pub ecs: &'a Ecs,
    pub imds: Option<&'a Arc<Imds>>,
    pub credential_store: &'a CredentialStore,
    pub registry: &'a TaskRegistry,
    pub conditions: &'a Conditions,
    pub heartbeats: &'a Heartbeats,
    pub metrics: &'a FeatureMetrics,
    pub gpu_report: &'a watch::Sender<GpuReport>,
}

impl FeatureContext<'_> {
    /// A feature's persistent state, in `<data directory>/<name>.json`.
    pub(super) fn saved_state<T: Default + DeserializeOwned>(&self, name: &str) -> SavedState<T> {
        SavedState::new(&self.config.host.data_dir, name)
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{setting} is true, but this host cannot provide {what} ({cause}); fix that, or remove the setting"
)]
pub struct Unavailable {
    setting: &'static str,
    what: &'static str,
    cause: String,
}

#[derive(Debug, thiserror::Error)]
enum DetectError {
    #[error(transparent)]
    DockerUnavailable(#[from] DockerError),
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
}

impl Features {
    /// The outer error is transient: Docker is unavailable. The inner one needs the operator.
    pub async fn detect(
        host: &FeatureContext<'_>,
    ) -> Result<Result<Self, Unavailable>, DockerError> {
        match Self::list(host).await {
            Ok(features) => Ok(Ok(features)),
            Err(DetectError::Unavailable(reason)) => Ok(Err(reason)),
            Err(DetectError::DockerUnavailable(error)) => Err(error),
        }
    }

    /// The order matters: a later feature overrides an earlier one's variables and log options.
    async fn list(host: &FeatureContext<'_>) -> Result<Self, DetectError> {
        let FeatureContext { config, docker, placement, systemd, .. } = *host;
        let aws_client = aws_client::TaskAwsClient {
            aws: host.aws.clone(),
            credential_store: host.credential_store.clone(),
        };
        let (limits, eni) = (FeatureSetting::task_limits(config), FeatureSetting::awsvpc(config));
        // These are slow, so they run concurrently.
        let (setup, faults, pause, awsvpc) = tokio::join!(
            docker.setup(),
            fault_injection::FaultInjection::detect(host),
            detect_pause(host),
            eni.detect_if_enabled(awsvpc::Awsvpc::detect(host))
        );
        let (setup, pause) = (setup?, pause?);

        let mut list = Self { registry: Some(host.registry.clone()), ..Self::default() };
        list.add(max_runtime::MaxRuntime);
        list.add(disk_limit::DiskLimit::new(host, setup.root.clone()));
        list.delegates.disk = Some(list.add(disk::Disk::new(host, setup.root, setup.image_store)));
        list.delegates.registries =
            Some(list.add(registries::Registries::new(&aws_client, &config.features.logins)));
        list.add(environment_files::EnvironmentFiles::new(&aws_client));
        // Before any secret is added, so that no secret is expanded.
        list.add(expand_env::ExpandEnv::new(host));
        list.add(endpoints::Endpoints::new(config));
        list.add(firelens::Firelens::new(host, &aws_client));
        let secrets = list.add(secrets::Secrets::new(&aws_client));
        list.add(secrets::SecretFiles::new(host, secrets.clone(), setup.has_selinux));
        list.delegates.secrets = Some(secrets);
        list.add(logs::Logs::new(config, &placement.region, setup.default_log_driver));
        list.add(region::Region::new(&placement.region, docker));
        list.delegates.gpus =
            list.add(accelerators::Accelerators::detect(host).await).devices.clone();
        list.add(volumes::Volumes::new(config, docker, setup.volume_drivers));
        list.add(efs::Efs::detect(host).await);
        // After EFS, so that a fault is lifted before a volume is unmounted.
        list.add(faults);
        if config.features.gmsa.is_enabled {
            list.add(gmsa::Gmsa::detect(host, &aws_client).await);
        }
        list.add(exec::Exec::detect(host).await);
        if config.features.ebs {
            list.delegates.ebs = Some(list.add(ebs::Ebs::new(systemd, host.registry)));
        }
        if config.features.metadata_file {
            list.add(metadata_file::MetadataFile::new(host, setup.has_selinux));
        }
        let cgroups = cgroup::TaskCgroups::detect(host, setup.uses_systemd_cgroups);
        if let Some(cgroups) = limits.detect_if_enabled(cgroups).await? {
            list.delegates.task_cap = list.add(cgroup::ParentCap::new(host, cgroups.clone())).cap;
            list.add(cgroups);
        }
        // A stop takes the features in reverse: first the delay, then Service Connect's drain, then this.
        list.add(pre_stop::PreStop::new(host));
        match pause {
            Ok(pause) => list.add_networks(host, pause, awsvpc?).await?,
            Err(reason) => {
                if awsvpc?.is_some() {
                    eni.warn_or_fail(&reason)?;
                }
                let cause = error_chain(&reason);
                tracing::warn!("Continuing without shared namespaces and Service Connect: {cause}");
            }
        }
        list.add(stop_delay::StopDelay::new(host));
        Ok(list)
    }

    /// The features that need pause containers.
    async fn add_networks(
        &mut self,
        host: &FeatureContext<'_>,
        pause: Pause,
        awsvpc: Option<awsvpc::Awsvpc>,
    ) -> Result<(), DetectError> {
        self.add(pause);
        let has_awsvpc = awsvpc.map(|awsvpc| self.add(awsvpc)).is_some();
        if !host.config.instance.is_external {
            self.add(service_connect::ServiceConnect::detect(host).await?);
        }
        // After Service Connect, which replaces the `nat` table that this adds to.
        if has_awsvpc {
            self.add(app_mesh::AppMesh { docker: host.docker.clone() });
        }
        Ok(())
    }

    fn add<F: Feature + 'static>(&mut self, feature: F) -> Arc<F> {
        let feature = Arc::new(feature);
        self.list.push(feature.clone());
        feature
    }
}

/// The setting that enables a feature which some hosts do not support.
struct FeatureSetting {
    mode: FeatureMode,
    setting: &'static str,
    what: &'static str,
}

impl FeatureSetting {
    fn task_limits(config: &Config) -> Self {
        let mode = config.cgroups.task_limits;
        Self { mode, setting: "ECS_ENABLE_TASK_CPU_MEM_LIMIT", what: "task CPU and memory limits" }
    }

    fn awsvpc(config: &Config) -> Self {
        Self { mode: config.awsvpc.mode, setting: "ECS_ENABLE_TASK_ENI", what: "awsvpc networking" }
    }

    /// `None` if the feature is disabled, or is optional and not supported.
    async fn detect_if_enabled<F>(
        &self,
        detect: impl Future<Output = Result<F, impl Error>>,
    ) -> Result<Option<F>, Unavailable> {
        if self.mode == FeatureMode::Off {
            return Ok(None);
        }
        match detect.await {
            Ok(feature) => Ok(Some(feature)),
            Err(reason) => self.warn_or_fail(&reason).map(|()| None),
        }
    }

    /// A missing feature is fatal only if the operator has enabled it explicitly.
    fn warn_or_fail(&self, reason: &dyn Error) -> Result<(), Unavailable> {
        let (&Self { mode, setting, what }, cause) = (self, error_chain(reason));
        if mode == FeatureMode::Required {
            return Err(Unavailable { setting, what, cause });
        }
        tracing::warn!("Continuing without {what}: {cause}");
        Ok(())
    }
}

async fn detect_pause(host: &FeatureContext<'_>) -> Result<Result<Pause, PauseError>, DockerError> {
    match Pause::detect(host.config, host.docker).await {
        Ok(pause) => Ok(Ok(pause)),
        Err(PauseError::Image(error @ DockerError::Timeout(_))) => Err(error),
        // The failure is permanent only if Docker still responds.
        Err(reason) => host.docker.ping().await.map(|()| Err(reason)),
    }
}
