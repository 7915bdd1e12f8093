//! `ecsd pull`. It does not go through the agent, whose start is still queued while user data runs.

use std::iter::repeat_n;
use std::time::Duration;

use backon::Retryable;

use super::output::print;
use super::{Exit, fail};
use crate::daemon::{self, placement};
use crate::domain::config::{self, Config};
use crate::domain::util::error_chain;
use crate::features::{FeatureError, HostPuller, RequestedImages};
use crate::platform::aws::{Aws, Imds};
use crate::platform::linux::machine;
use crate::platform::systemd::Manager;

/// In user data, Docker may still be starting.
const DOCKER_WAIT_SECONDS: usize = 30;

/// Pull images with the host's registry logins, and keep them from periodic cleanup
///
/// An image in ECR is pulled with the instance's role. Without an argument, pulls those of
/// ECSD_PREPULL_IMAGES. Works while the agent is not running. Exits 1 if any image could not be pulled.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ecsd pull 111122223333.dkr.ecr.us-west-2.amazonaws.com/web:1.4"
)]
pub struct Arguments {
    /// Such as nginx:1.27
    #[arg(value_name = "IMAGE", value_parser = config::image_name)]
    images: Vec<String>,
}

pub async fn run(Arguments { images }: Arguments) -> Exit {
    if !machine::is_root() {
        return super::needs_root();
    }
    let config = super::config::of_this_host().await;
    let images = if images.is_empty() { config.prepull.images.clone() } else { images };
    if images.is_empty() {
        eprintln!("ecsd: name an image, or set ECSD_PREPULL_IMAGES");
        return Exit::Usage;
    }
    let systemd = Manager::default();
    let connect = || daemon::docker::connect(&config.host.docker, &systemd);
    let docker = match connect.retry(repeat_n(Duration::from_secs(1), DOCKER_WAIT_SECONDS)).await {
        Ok(docker) => docker,
        Err(error) => return fail(&error),
    };
    // Each call to ECR goes to its registry's region.
    let region = placement::region(&config.aws, None).unwrap_or_default();
    let imds = Imds::from_config(&config.aws);
    let puller = HostPuller::new(&config, docker, Aws::new(&config.aws, &region, imds));

    let mut exit = Exit::Success;
    for image in &images {
        match pull(&puller, &config, image).await {
            Ok(()) => print(format!("Pulled {image}")),
            Err(error) => {
                eprintln!("ecsd: cannot pull {image}: {}", error_chain(&*error));
                exit = Exit::Failure;
            }
        }
    }
    exit
}

async fn pull(puller: &HostPuller, config: &Config, image: &str) -> Result<(), FeatureError> {
    puller.pull(image).await?;
    Ok(RequestedImages::new(&config.host.data_dir).add(image).await?)
}
