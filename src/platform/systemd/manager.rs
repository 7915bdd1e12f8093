//! systemd's manager, over the system bus. `tests/systemd_219.rs` checks its calls against version 219.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use zbus::DBusError;
use zbus::proxy::{Builder, CacheProperties, Defaults};
use zbus::zvariant::Value;

use super::proxies::{ManagerProxy, Property, ServiceProxy, UnitProxy};

/// systemd answers at once, except during a reload.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const ROOT: &str = "/org/freedesktop/systemd1";

#[derive(Debug, thiserror::Error)]
#[error("D-Bus call {method} to systemd failed")]
pub struct BusError {
    method: &'static str,
    source: Box<zbus::Error>,
}

impl BusError {
    /// Whether the bus or systemd is stalled or restarting, so that the same call may work later.
    pub fn is_outage(&self) -> bool {
        let from_the_bus =
            [".ServiceUnknown", ".NameHasNoOwner", ".NoReply", ".Disconnected", ".TimedOut"];
        matches!(*self.source, zbus::Error::InputOutput(_) | zbus::Error::Handshake(_))
            || from_the_bus.iter().any(|name| self.is(name))
    }

    pub(super) fn is(&self, name: &str) -> bool {
        match &*self.source {
            zbus::Error::MethodError(error, ..) => error.ends_with(name),
            zbus::Error::FDO(error) => error.name().ends_with(name),
            _ => false,
        }
    }
}

/// Connects on first use, and reconnects after a bus outage. Clones share the connection.
#[derive(Clone, Default)]
pub struct Manager(Arc<Mutex<Option<zbus::Connection>>>);

impl Manager {
    /// Such as `active` or `failed`. A unit that does not exist is `inactive`.
    pub async fn active_state(&self, unit: &str) -> Result<String, BusError> {
        self.unit(unit, "ActiveState", |it| async move { it.active_state().await }).await
    }

    /// Neither running, nor on its way up or down.
    pub async fn is_down(&self, unit: &str) -> Result<bool, BusError> {
        Ok(matches!(&*self.active_state(unit).await?, "inactive" | "failed"))
    }

    /// Such as `loaded`, `not-found` or `masked`.
    pub(super) async fn load_state(&self, unit: &str) -> Result<String, BusError> {
        self.unit(unit, "LoadState", |it| async move { it.load_state().await }).await
    }

    pub async fn status_text(&self, service: &str) -> Result<String, BusError> {
        self.service(service, "StatusText", |it| async move { it.status_text().await }).await
    }

    /// Whether a connection to `socket` would make systemd start `service`.
    pub async fn would_socket_activate(
        &self,
        service: &str,
        socket: &str,
    ) -> Result<bool, BusError> {
        let is_off = !matches!(&*self.active_state(service).await?, "active" | "reloading");
        Ok(is_off && self.active_state(socket).await? == "active")
    }

    /// Makes a slice with these limits, unless it exists.
    pub async fn start_slice(&self, name: &str, limits: &[(&str, u64)]) -> Result<(), BusError> {
        match self.start_transient(name, &properties(limits)).await {
            Err(error) if error.is(".UnitExists") => self.set_limits(name, limits).await,
            other => other,
        }
    }

    /// Limits a slice that has a unit file, until the host reboots.
    pub async fn limit_slice(&self, name: &str, limits: &[(&str, u64)]) -> Result<(), BusError> {
        // systemd 219 sets the properties only of a unit that is loaded.
        self.start_unit(name).await?;
        self.set_limits(name, limits).await
    }

    async fn set_limits(&self, name: &str, limits: &[(&str, u64)]) -> Result<(), BusError> {
        let limits = &properties(limits);
        self.manager("SetUnitProperties", |it| async move {
            it.set_unit_properties(name, true, limits).await
        })
        .await
    }

    /// Fails, and leaves the queue alone, if a job such as a shutdown is in the way.
    pub(super) async fn start_transient(
        &self,
        name: &str,
        properties: &[Property<'_>],
    ) -> Result<(), BusError> {
        self.manager("StartTransientUnit", |it| async move {
            it.start_transient_unit(name, "fail", properties, &[]).await
        })
        .await
        .map(drop)
    }

    pub(super) async fn start_unit(&self, name: &str) -> Result<(), BusError> {
        self.manager("StartUnit", |it| async move { it.start_unit(name, "fail").await })
            .await
            .map(drop)
    }

    pub(super) async fn reload(&self) -> Result<(), BusError> {
        self.manager("Reload", |it| async move { it.reload().await }).await
    }

    pub(super) async fn reset_failed(&self, name: &str) -> Result<(), BusError> {
        self.manager("ResetFailedUnit", |it| async move { it.reset_failed_unit(name).await }).await
    }

    pub async fn stop_unit(&self, name: &str) -> Result<(), BusError> {
        match self
            .manager("StopUnit", |it| async move { it.stop_unit(name, "replace").await })
            .await
        {
            Err(error) if error.is(".NoSuchUnit") => Ok(()),
            other => other.map(drop),
        }
    }

    /// `what` names the method or property, for the error message.
    pub(super) async fn manager<T, F: Future<Output = zbus::Result<T>>>(
        &self,
        what: &'static str,
        call: impl Fn(ManagerProxy<'static>) -> F,
    ) -> Result<T, BusError> {
        self.call(ROOT, what, call).await
    }

    pub(super) async fn unit<T, F: Future<Output = zbus::Result<T>>>(
        &self,
        unit: &str,
        what: &'static str,
        call: impl Fn(UnitProxy<'static>) -> F,
    ) -> Result<T, BusError> {
        self.call(&unit_path(unit), what, call).await
    }

    pub(super) async fn service<T, F: Future<Output = zbus::Result<T>>>(
        &self,
        unit: &str,
        what: &'static str,
        call: impl Fn(ServiceProxy<'static>) -> F,
    ) -> Result<T, BusError> {
        self.call(&unit_path(unit), what, call).await
    }

    async fn call<P, T, F>(
        &self,
        path: &str,
        method: &'static str,
        call: impl Fn(P) -> F,
    ) -> Result<T, BusError>
    where
        P: Defaults + From<zbus::Proxy<'static>>,
        F: Future<Output = zbus::Result<T>>,
    {
        let attempt = || async {
            // A cache would subscribe to signals, which can be lost with the bus.
            let builder =
                Builder::<P>::new(&self.connection().await?).cache_properties(CacheProperties::No);
            call(builder.path(path.to_owned())?.build().await?).await
        };
        let attempts = async {
            match attempt().await {
                // A restart of the bus shows only when the old connection is next used.
                Err(zbus::Error::InputOutput(_)) => {
                    self.0.lock().await.take();
                    attempt().await
                }
                answered => answered,
            }
        };
        let timed_out = |_| Err(std::io::Error::from(std::io::ErrorKind::TimedOut).into());
        let result = tokio::time::timeout(CALL_TIMEOUT, attempts).await.unwrap_or_else(timed_out);
        if !matches!(result, Ok(_) | Err(zbus::Error::MethodError(..) | zbus::Error::FDO(_))) {
            // If it is locked, another caller is already making a new one.
            drop(self.0.try_lock().map(|mut kept| kept.take()));
        }
        result.map_err(|source| BusError { method, source: Box::new(source) })
    }

    async fn connection(&self) -> zbus::Result<zbus::Connection> {
        let mut kept = self.0.lock().await;
        match &*kept {
            Some(connection) => Ok(connection.clone()),
            None => Ok(kept.insert(zbus::Connection::system().await?).clone()),
        }
    }
}

fn properties<'a>(limits: &[(&'a str, u64)]) -> Vec<Property<'a>> {
    limits.iter().map(|&(property, limit)| (property, Value::from(limit))).collect()
}

fn unit_path(unit: &str) -> String {
    let escape = |byte: u8| {
        if byte.is_ascii_alphanumeric() {
            char::from(byte).to_string()
        } else {
            format!("_{byte:02x}")
        }
    };
    format!("{ROOT}/unit/{}", unit.bytes().map(escape).collect::<String>())
}
