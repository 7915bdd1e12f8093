//! A stand-in for upstream's Docker volume plugin, which does not start again after a reboot.
//!
//! Docker still assigns inherited EFS volumes to that plugin. If it does not respond, Docker waits 15 s at
//! every start, and can never remove those volumes.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{efs, mount_point};
use crate::domain::task::Task;
use crate::features::mounts;
use crate::state::TaskRegistry;

const DIRECTORY: &str = "/run/docker/plugins";
const SOCKET: &str = "/run/docker/plugins/amazon-ecs-volume-plugin.sock";
const POLL_INTERVAL: Duration = Duration::from_secs(5);
const MAX_REQUEST_BYTES: usize = 64 << 10;

/// Returns once no task has an inherited volume.
pub async fn serve_if_needed(registry: &TaskRegistry) {
    while !volumes(registry).is_empty() {
        if UnixStream::connect(SOCKET).await.is_err()
            && let Err(error) = serve(registry).await
        {
            tracing::warn!(
                "Cannot serve the socket of amazon-ecs-volume-plugin, {SOCKET}: {error}"
            );
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// The name and mount point of each inherited volume.
fn volumes(registry: &TaskRegistry) -> Vec<(String, PathBuf)> {
    let inherited = |task: Arc<Task>| -> Vec<_> {
        let all = efs(&task.spec.volumes).into_iter().map(|(_, volume)| volume);
        all.filter(|it| it.is_inherited)
            .map(|it| (it.docker_name.clone(), mount_point(it)))
            .collect()
    };
    registry.all_tasks().flat_map(inherited).collect()
}

/// Serves until the last task with an inherited volume has been cleaned up.
async fn serve(registry: &TaskRegistry) -> io::Result<()> {
    // The same mode as when Docker creates it.
    tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(DIRECTORY).await?;
    let _ = tokio::fs::remove_file(SOCKET).await;
    let (listener, mut connections) = (UnixListener::bind(SOCKET)?, JoinSet::new());
    while !volumes(registry).is_empty() {
        tokio::select! {
            accepted = listener.accept() => {
                let (stream, registry) = (TokioIo::new(accepted?.0), registry.clone());
                let service = service_fn(move |request| respond(registry.clone(), request));
                connections.spawn(http1::Builder::new().serve_connection(stream, service));
            }
            Some(_) = connections.join_next() => {}
            () = sleep(POLL_INTERVAL) => {}
        }
    }
    tokio::fs::remove_file(SOCKET).await
}

async fn respond(
    registry: TaskRegistry,
    request: Request<Incoming>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await.unwrap_or_default();
    let body: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
    let volume = volumes(&registry).into_iter().find(|(name, _)| body["Name"] == *name);
    let reply = match (head.uri.path(), volume) {
        ("/Plugin.Activate", _) => json!({"Implements": ["VolumeDriver"]}),
        ("/VolumeDriver.Capabilities", _) => json!({"Capabilities": {"Scope": "local"}}),
        // Some of these volumes may belong to the local driver, which lists them itself.
        ("/VolumeDriver.List", _) => json!({"Volumes": []}),
        ("/VolumeDriver.Unmount" | "/VolumeDriver.Remove", _) => json!({}),
        ("/VolumeDriver.Get", Some((name, path))) => {
            json!({"Volume": {"Name": name, "Mountpoint": path}})
        }
        ("/VolumeDriver.Path", Some((_, path))) => json!({"Mountpoint": path}),
        ("/VolumeDriver.Mount", Some((_, path))) => mount(&path).await,
        _ => json!({"Err": "no such volume"}),
    };
    Ok(Response::new(reply.to_string().into()))
}

/// A container must never get the directory without its mount.
async fn mount(path: &Path) -> Value {
    match mounts::has_mount(path).await {
        Ok(true) => json!({"Mountpoint": path}),
        _ => {
            json!({"Err": "this EFS volume was mounted by amazon-ecs-volume-plugin, which is no longer running"})
        }
    }
}
