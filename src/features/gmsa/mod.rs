//! gMSA: Kerberos tickets for containers, from the daemon credentials-fetcher.
//!
//! A lease is saved as soon as it is added. It is released in the background once its task has stopped, so
//! that neither the task's stop nor its cleanup depends on the daemon.

mod fetcher;
mod release;
mod renewal;
mod spec;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;

use self::fetcher::CredentialsFetcher;
use self::spec::{CredentialSpec, SpecError, SpecReader};
use super::aws_client::TaskAwsClient;
use super::saved_state::SavedState;
use super::{Capability, Feature, FeatureContext, FeatureError, enabled};
use crate::domain::task::{
    ContainerRequest, KerberosLeases, RequiredCapability, Task, TaskArn, is_credential_spec,
};
use crate::platform::linux::command::HostCommand;
use crate::state::{CredentialStore, TaskRegistry};

const STATE: &str = "kerberos-leases";
const TICKETS_INSIDE: &str = "/var/credentials-fetcher/krbdir";
const RETRY_DELAY: Duration = Duration::from_secs(30);

/// By task id.
type SavedLeases = BTreeMap<String, KerberosLeases>;

#[derive(Debug, thiserror::Error)]
enum GmsaError {
    #[error("cannot use the gMSA credential spec {0}")]
    Spec(String, #[source] SpecError),
    #[error("two gMSA credential specs name the account {0}, in different domains")]
    AmbiguousAccount(String),
    #[error("credentials-fetcher gave no ticket for the gMSA credential spec {0}")]
    NoTicket(String),
}

pub struct Gmsa {
    fetcher: CredentialsFetcher,
    specs: SpecReader,
    leases: SavedState<SavedLeases>,
    /// For each task, the execution role's access key id with which its tickets were last fetched.
    renewed: Mutex<HashMap<TaskArn, String>>,
    has_daemon: bool,
    has_host_identity: bool,
    registry: TaskRegistry,
    credential_store: CredentialStore,
}

pub async fn saved_leases(data_dir: &Path) -> SavedLeases {
    SavedState::<SavedLeases>::new(data_dir, STATE).lock().await.clone()
}

impl Gmsa {
    pub async fn detect(host: &FeatureContext<'_>, aws_client: &TaskAwsClient) -> Self {
        let config = &host.config.features.gmsa;
        let has_daemon = tokio::fs::try_exists(&config.socket).await.unwrap_or(false);
        if !has_daemon {
            tracing::warn!(
                "Not advertising gMSA, although ECS_GMSA_SUPPORTED is true: credentials-fetcher has no socket at {}",
                config.socket.display()
            );
        }
        Self {
            fetcher: CredentialsFetcher { socket: config.socket.clone() },
            specs: SpecReader {
                aws_client: aws_client.clone(),
                region: host.placement.region.clone(),
            },
            leases: host.saved_state(STATE),
            renewed: Mutex::default(),
            has_daemon,
            has_host_identity: config.has_host_identity || is_domain_joined().await,
            registry: host.registry.clone(),
            credential_store: host.credential_store.clone(),
        }
    }

    /// The Go agent's leases are not used, since it can give `web1` the directory of `web10`.
    async fn ticket_directory(&self, task: &Task, name: &str) -> Option<String> {
        let saved = self.leases.lock().await;
        saved.get(task.spec.arn.id())?.values().find_map(|tickets| tickets.get(name).cloned())
    }

    async fn read_spec(&self, task: &TaskArn, name: &str) -> Result<CredentialSpec, GmsaError> {
        self.specs.read(task, name).await.map_err(|error| GmsaError::Spec(name.into(), error))
    }

    /// One lease for all of `specs`, which have the same user or none.
    async fn add_lease(
        &self,
        task: &TaskArn,
        specs: &[(&str, CredentialSpec)],
    ) -> Result<(), FeatureError> {
        let Some((_, first)) = specs.first() else { return Ok(()) };
        // The daemon names each directory after its account alone.
        let mut accounts = BTreeMap::new();
        for (_, spec) in specs {
            let known: &CredentialSpec = accounts.entry(account_key(&spec.account)).or_insert(spec);
            if !known.domain.eq_ignore_ascii_case(&spec.domain) {
                return Err(GmsaError::AmbiguousAccount(spec.account.clone()).into());
            }
        }
        let texts = accounts.values().map(|spec| spec.text.clone()).collect();
        let lease = self.fetcher.add_lease(texts, first.user.as_ref()).await?;
        let directory_of = |spec: &CredentialSpec| {
            let is_its = |directory: &&String| {
                directory.rsplit_terminator('/').next().map(account_key)
                    == Some(account_key(&spec.account))
            };
            lease.directories.iter().find(is_its).cloned()
        };
        let tickets =
            specs.iter().filter_map(|(name, spec)| Some(((*name).to_owned(), directory_of(spec)?)));
        let tickets = tickets.collect();
        let mut saved = self.leases.lock().await;
        saved.entry(task.id().into()).or_default().insert(lease.id.clone(), tickets);
        saved.save().await?;
        match specs.iter().find(|(_, spec)| directory_of(spec).is_none()) {
            Some((name, _)) => Err(GmsaError::NoTicket((*name).into()).into()),
            None => Ok(()),
        }
    }
}

async fn is_domain_joined() -> bool {
    HostCommand::new("realm")
        .arg("list")
        .run()
        .await
        .is_ok_and(|realms| realms.contains("domain-name"))
}

/// Active Directory ignores case, and a machine account's name may end in a dollar sign.
fn account_key(account: &str) -> String {
    account.trim_end_matches('$').to_lowercase()
}

#[async_trait]
impl Feature for Gmsa {
    fn capabilities(&self) -> Vec<Capability> {
        let names = [
            ("gmsa-domainless", self.has_daemon),
            ("gmsa", self.has_daemon && self.has_host_identity),
        ];
        enabled(names).map(Capability::new).collect()
    }

    /// True even without the daemon, so that `prepare` can say what is wrong with it.
    fn provides(&self, required: &RequiredCapability) -> bool {
        *required == RequiredCapability::CredentialSpecs
    }

    async fn run(&self) {
        tokio::join!(self.keep_releasing(), self.keep_renewing());
    }

    async fn prepare(&self, task: &Task) -> Result<(), FeatureError> {
        let (arn, keys) = (&task.spec.arn, self.execution_key_id(&task.spec.arn));
        let uncreated = task.each_container().filter(|(_, container)| container.observed.is_none());
        let names: BTreeSet<_> =
            uncreated.filter_map(|(spec, _)| spec.features.credential_spec.as_deref()).collect();
        // Every spec is read before the first lease is added.
        let mut specs = Vec::new();
        for name in names {
            if self.ticket_directory(task, name).await.is_none() {
                specs.push((name, self.read_spec(arn, name).await?));
            }
        }
        if let Some(keys) = keys.filter(|_| !specs.is_empty() && !task.has_active_containers()) {
            self.renewed.lock().expect("panics abort").insert(arn.clone(), keys);
        }
        let (domainless, joined): (Vec<_>, Vec<_>) =
            specs.into_iter().partition(|(_, spec)| spec.user.is_some());
        for specs in domainless.chunks(1).chain([&joined[..]]) {
            self.add_lease(arn, specs).await?;
        }
        Ok(())
    }

    async fn configure_container(
        &self,
        task: &Task,
        index: usize,
        request: &mut ContainerRequest,
    ) -> Result<(), FeatureError> {
        let Some(name) = &task.spec.containers[index].features.credential_spec else {
            return Ok(());
        };
        let directory = self
            .ticket_directory(task, name)
            .await
            .ok_or_else(|| GmsaError::NoTicket(name.clone()))?;
        request.bind(directory.as_ref(), TICKETS_INSIDE, &["ro"]);
        if let Some(mut options) =
            request.host_config.get("SecurityOpt").and_then(Value::as_array).cloned()
        {
            options.retain(|option| !is_credential_spec(option));
            request.host_config.set("SecurityOpt", options);
        }
        Ok(())
    }

    /// The Go agent's leases are known only from the task's record, which is about to go.
    async fn clean_up(&self, task: &Task) -> Result<(), FeatureError> {
        self.renewed.lock().expect("panics abort").remove(&task.spec.arn);
        if !task.spec.inherited_leases.is_empty() {
            let mut saved = self.leases.lock().await;
            saved
                .entry(task.spec.arn.id().into())
                .or_default()
                .extend(task.spec.inherited_leases.clone());
            saved.save().await?;
        }
        Ok(())
    }
}
