//! A container's writable layer.

use std::path::PathBuf;

use bollard::query_parameters::InspectContainerOptions;
use serde::Deserialize;
use serde_json::Value;

use super::client::convert_reply;
use super::error::if_present;
use super::{Docker, DockerError, LONG_TIMEOUT};

pub enum WritableLayer {
    /// With `overlay2`. The caller measures it, because Docker counts a sparse file at its full length.
    Directory(PathBuf),
    /// Other storage drivers do not name a directory.
    Bytes(u64),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Inspected {
    graph_driver: Value,
    size_rw: Option<u64>,
}

impl Docker {
    /// A container that has been removed takes no space.
    pub async fn writable_layer(&self, name: &str) -> Result<WritableLayer, DockerError> {
        let inspect = async |size| {
            let inspected = self.call(LONG_TIMEOUT, |api| async move {
                let options = Some(InspectContainerOptions { size });
                convert_reply::<Inspected>(api.inspect_container(name, options).await)
            });
            if_present(inspected.await).map(Option::unwrap_or_default)
        };
        Ok(match inspect(false).await?.graph_driver["Data"]["UpperDir"].as_str() {
            Some(path) => WritableLayer::Directory(path.into()),
            None => WritableLayer::Bytes(inspect(true).await?.size_rw.unwrap_or_default()),
        })
    }
}
