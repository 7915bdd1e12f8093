//! Task credentials. They are kept in memory and under `/run`, never on a disk, so that a
//! restarted agent can serve them before it has reached ECS.

#![expect(clippy::disallowed_methods, reason = "its files are under /run, which is a tmpfs")]

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::domain::task::{Credentials, CredentialsId, Role, Task, TaskArn};
use crate::domain::util::{CachedBody, Secret};
use crate::platform::linux::files::{ROOT_ONLY, remove_file_if_present, replace_file};
use crate::platform::linux::run_files::RUN_DIRECTORY;

/// The task, role and keys behind a credentials id.
#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub task: TaskArn,
    pub role: Role,
    /// `None` for an id that is known from the state file, until ECS sends its keys again.
    pub credentials: Option<Credentials>,
    pub reply: CachedBody,
}

impl Grant {
    fn new(task: TaskArn, role: Role, credentials: Option<Credentials>) -> Arc<Self> {
        Arc::new(Self { task, role, credentials, reply: CachedBody::default() })
    }
}

/// The default value keeps credentials only in memory.
#[derive(Clone, Default)]
pub struct CredentialStore {
    directory: Option<PathBuf>,
    grants: Arc<RwLock<HashMap<CredentialsId, Arc<Grant>>>>,
    changes: watch::Sender<()>,
}

impl CredentialStore {
    pub fn in_run_directory() -> Self {
        Self::open(&Path::new(RUN_DIRECTORY).join("credentials"))
    }

    fn open(directory: &Path) -> Self {
        let files = fs::read_dir(directory).into_iter().flatten().flatten();
        let files = files
            .filter(|file| file.path().extension().is_some_and(|extension| extension == "json"));
        let records = files.filter_map(|file| {
            serde_json::from_slice::<Vec<Record>>(&fs::read(file.path()).ok()?).ok()
        });
        Self {
            directory: Some(directory.to_owned()),
            grants: Arc::new(RwLock::new(records.flatten().filter_map(Record::restore).collect())),
            changes: watch::Sender::default(),
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Grant>> {
        self.grants.read().expect("panics abort").get(id).cloned()
    }

    pub fn find(&self, is_wanted: impl Fn(&CredentialsId, &Grant) -> bool) -> Option<Arc<Grant>> {
        let grants = self.grants.read().expect("panics abort");
        grants.iter().find(|(id, grant)| is_wanted(id, grant)).map(|(_, grant)| grant.clone())
    }

    /// If ECS has sent the role under several ids, returns the grant that expires last.
    pub fn of_task(&self, task: &TaskArn, role: Role) -> Option<Arc<Grant>> {
        let grants = self.grants.read().expect("panics abort");
        let matching = grants.values().filter(|grant| grant.task == *task && grant.role == role);
        matching
            .max_by_key(|grant| grant.credentials.as_ref().map(|it| it.expiration.as_str()))
            .cloned()
    }

    /// The earliest expiry among task roles. Execution roles do not count.
    pub fn first_expiry(&self) -> Option<jiff::Timestamp> {
        let grants = self.grants.read().expect("panics abort");
        let in_use = grants.values().filter(|grant| grant.role == Role::Application);
        in_use.filter_map(|grant| grant.credentials.as_ref()?.expiration.parse().ok()).min()
    }

    /// Ignores keys that expire before the current ones, as those in a redelivered message can.
    pub fn put(&self, task: &TaskArn, role: Role, credentials: Credentials) {
        let id = credentials.id.clone();
        let expiry = |keys: &Credentials| keys.expiration.parse::<jiff::Timestamp>().ok();
        let present = self.get(id.expose()).and_then(|grant| expiry(grant.credentials.as_ref()?));
        if expiry(&credentials).zip(present).is_some_and(|(new, present)| new < present) {
            return;
        }
        let grant = Grant::new(task.clone(), role, Some(credentials));
        self.grants.write().expect("panics abort").insert(id, grant);
        self.write(task);
        self.changes.send_replace(());
    }

    /// Signals each arrival of keys.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Registers a saved task's ids, so that a request for them gets "not available yet" instead of "not
    /// found".
    pub fn expect(&self, task: &Task) {
        let mut grants = self.grants.write().expect("panics abort");
        let task_role = task.task_role.as_ref().filter(|_| task.is_live());
        for (role, id) in
            [(Role::Application, task_role), (Role::Execution, task.execution_role.as_ref())]
        {
            if let Some(id) = id {
                grants
                    .entry(id.clone())
                    .or_insert_with(|| Grant::new(task.spec.arn.clone(), role, None));
            }
        }
    }

    pub fn revoke(&self, is_revoked: impl Fn(&Grant) -> bool) {
        let tasks: HashSet<_> = self
            .grants
            .write()
            .expect("panics abort")
            .extract_if(|_, grant| is_revoked(grant))
            .map(|(_, grant)| grant.task.clone())
            .collect();
        tasks.iter().for_each(|task| self.write(task));
    }

    pub fn rewrite(&self) {
        let grants = self.grants.read().expect("panics abort");
        let tasks: HashSet<_> = grants.values().map(|grant| grant.task.clone()).collect();
        drop(grants);
        tasks.iter().for_each(|task| self.write(task));
    }

    /// Writes the task's file. If that fails, a restarted agent has to wait for ECS to resend the
    /// credentials.
    fn write(&self, task: &TaskArn) {
        let Some(directory) = &self.directory else { return };
        let grants = self.grants.read().expect("panics abort");
        let records: Vec<_> = grants
            .values()
            .filter(|grant| grant.task == *task)
            .filter_map(|grant| Record::of(grant))
            .collect();
        let path = directory.join(format!("{}.json", task.id()));
        let result = match records.is_empty() {
            true => remove_file_if_present(&path),
            false => (fs::DirBuilder::new().recursive(true).mode(0o700).create(directory))
                .and_then(|()| replace_file(&path, &serde_json::to_vec(&records)?, ROOT_ONLY)),
        };
        if let Err(error) = result {
            tracing::warn!(task_id = task.id(), "Cannot update {}: {error}", path.display());
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Record {
    task_arn: String,
    is_execution_role: bool,
    id: String,
    role_arn: String,
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

impl Record {
    fn of(grant: &Grant) -> Option<Self> {
        let credentials = grant.credentials.clone()?;
        Some(Self {
            task_arn: grant.task.to_string(),
            is_execution_role: grant.role == Role::Execution,
            id: credentials.id.expose().into(),
            role_arn: credentials.role_arn,
            access_key_id: credentials.access_key_id,
            secret_access_key: credentials.secret_access_key.expose().into(),
            session_token: credentials.session_token.expose().into(),
            expiration: credentials.expiration,
        })
    }

    fn restore(self) -> Option<(CredentialsId, Arc<Grant>)> {
        let id = CredentialsId::new(&self.id);
        let credentials = Credentials {
            id: id.clone(),
            role_arn: self.role_arn,
            access_key_id: self.access_key_id,
            secret_access_key: Secret::new(self.secret_access_key),
            session_token: Secret::new(self.session_token),
            expiration: self.expiration,
        };
        let role = if self.is_execution_role { Role::Execution } else { Role::Application };
        Some((id, Grant::new(TaskArn::parse(&self.task_arn).ok()?, role, Some(credentials))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tempfile::tempdir;

    use super::*;

    #[test]
    fn credentials_survive_a_restart_until_a_grant_is_revoked() {
        let (directory, task) = (tempdir().unwrap(), TaskArn::parse("task/a").unwrap());
        let wire = json!({"credentialsId": "id", "accessKeyId": "key", "secretAccessKey": "s", "sessionToken": "t", "expiration": "x"});
        let credentials = Credentials::from_wire(&wire).unwrap();
        CredentialStore::open(directory.path()).put(&task, Role::Execution, credentials.clone());

        let credential_store = CredentialStore::open(directory.path());
        assert_eq!(
            credential_store.get("id").as_deref(),
            Some(&Grant {
                task,
                role: Role::Execution,
                credentials: Some(credentials),
                reply: Default::default()
            })
        );
        credential_store.revoke(|_| true);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }
}
