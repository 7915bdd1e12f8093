//! Renews domainless tickets whenever ECS sends a task new credentials.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use super::{Gmsa, RETRY_DELAY, spec};
use crate::domain::task::{Role, Task, TaskArn};
use crate::features::warn;

impl Gmsa {
    pub(super) fn execution_key_id(&self, task: &TaskArn) -> Option<String> {
        let grant = self.credential_store.of_task(task, Role::Execution)?;
        grant.credentials.as_ref().map(|keys| keys.access_key_id.clone())
    }

    /// The daemon keeps no password, so it cannot renew a domainless ticket by itself. Returns false if
    /// the renewal should be tried again soon.
    async fn renew_if_due(&self, task: &Task) -> bool {
        let arn = &task.spec.arn;
        let names: BTreeSet<_> =
            spec_names(task).filter(|name| spec::is_domainless(name)).collect();
        if names.is_empty() || !task.has_active_containers() || task.stopping {
            return true;
        }
        let Some(keys) = self.execution_key_id(arn) else { return true };
        if self.renewed.lock().expect("panics abort").get(arn) == Some(&keys) {
            return true;
        }
        let (mut users, mut is_done) = (Vec::new(), true);
        for name in names {
            match self.read_spec(arn, name).await {
                Ok(spec) => users.extend(spec.user.filter(|it| !users.contains(it))),
                Err(error) => {
                    warn(arn, "Cannot renew its Kerberos tickets; retrying", &error);
                    is_done = false;
                }
            }
        }
        for user in users {
            if let Err(error) = self.fetcher.renew(&user).await {
                warn(arn, "Cannot renew its Kerberos tickets", &error);
                // After a refusal, retry only when ECS sends new credentials: repeating a wrong password could lock
                // the user out.
                is_done &= !error.is_outage();
            }
        }
        if is_done {
            self.renewed.lock().expect("panics abort").insert(arn.clone(), keys);
        }
        is_done
    }

    pub(super) async fn keep_renewing(&self) {
        let (mut keys, mut tasks) = (self.credential_store.changes(), self.registry.changes());
        loop {
            let all = self.registry.live_tasks();
            if join_all(all.iter().map(|task| self.renew_if_due(task))).await.contains(&false) {
                let _ = tokio::time::timeout(RETRY_DELAY, keys.changed()).await;
            } else {
                drop(all);
                tokio::select! { _ = keys.changed() => {}, _ = tasks.changed() => {} }
            }
        }
    }
}

fn spec_names(task: &Task) -> impl Iterator<Item = &str> {
    task.spec
        .containers
        .iter()
        .filter_map(|container| container.features.credential_spec.as_deref())
}
