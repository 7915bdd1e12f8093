//! Volumes, and the plugins that drive them.

use std::collections::BTreeMap;

use bollard::models::VolumeCreateRequest;
use bollard::query_parameters::RemoveVolumeOptions;
use serde::Deserialize;

use super::client::{convert_reply, ignore_reply};
use super::error::if_present;
use super::{Docker, DockerError, LONG_TIMEOUT, SHORT_TIMEOUT};
use crate::domain::task::DockerVolume;
use crate::platform::linux::blocking;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Volume {
    name: String,
    driver: Option<String>,
    options: Option<BTreeMap<String, String>>,
    labels: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Plugin {
    name: String,
    enabled: bool,
    config: serde_json::Value,
}

impl Plugin {
    fn drives_volumes(&self) -> bool {
        let mut kinds = self.config["Interface"]["Types"].as_array().into_iter().flatten();
        kinds.any(|kind| kind.as_str().is_some_and(|kind| kind.contains("volumedriver")))
    }
}

impl Docker {
    /// Does nothing if the volume exists.
    pub async fn create_volume(&self, volume: &DockerVolume) -> Result<(), DockerError> {
        let DockerVolume { name, driver, options, labels } = volume;
        let request = VolumeCreateRequest {
            name: Some(name.clone()),
            driver: driver.clone(),
            driver_opts: Some(options.clone().into_iter().collect()),
            labels: Some(labels.clone().into_iter().collect()),
            ..Default::default()
        };
        self.call(LONG_TIMEOUT, |api| async move { ignore_reply(api.create_volume(request).await) })
            .await
    }

    pub async fn volume(&self, name: &str) -> Result<Option<DockerVolume>, DockerError> {
        let found = if_present(
            self.call(
                LONG_TIMEOUT,
                |api| async move { convert_reply(api.inspect_volume(name).await) },
            )
            .await,
        )?;
        Ok(found.map(|Volume { name, driver, options, labels }| DockerVolume {
            name,
            driver,
            options: options.unwrap_or_default(),
            labels: labels.unwrap_or_default(),
        }))
    }

    pub async fn remove_volume(&self, name: &str) -> Result<(), DockerError> {
        let remove = self.call(LONG_TIMEOUT, |api| async move {
            Ok(api.remove_volume(name, None::<RemoveVolumeOptions>).await?)
        });
        if_present(remove.await).map(drop)
    }

    /// The volume plugins. `docker info` lists a plugin only after it has been used.
    pub(super) async fn volume_plugins(&self) -> Result<Vec<String>, DockerError> {
        let plugins: Option<Vec<Plugin>> = self
            .call(SHORT_TIMEOUT, |api| async move { convert_reply(api.list_plugins(None).await) })
            .await?;
        let legacy: Vec<_> = blocking::run(|| legacy_plugins().collect()).await;
        let managed = plugins.into_iter().flatten().filter(|it| it.enabled && it.drives_volumes());
        Ok(managed.map(|plugin| plugin.name).chain(legacy).collect())
    }
}

/// Docker finds these by their files, and only when a container asks for one.
#[expect(clippy::disallowed_methods, reason = "on the blocking pool")]
fn legacy_plugins() -> impl Iterator<Item = String> {
    let directories = ["/run/docker/plugins", "/etc/docker/plugins", "/usr/lib/docker/plugins"];
    let files = directories
        .into_iter()
        .flat_map(|directory| std::fs::read_dir(directory).into_iter().flatten().flatten());
    files.filter_map(|file| {
        let name = file.file_name().into_string().ok()?;
        let stem = [".sock", ".spec", ".json"]
            .into_iter()
            .find_map(|extension| name.strip_suffix(extension));
        stem.or(file.path().join(format!("{name}.sock")).exists().then_some(&name))
            .map(str::to_owned)
    })
}
