//! Installs and removes the agent. Shared by the package scripts and `ecsd install`.

#![expect(clippy::disallowed_methods, reason = "a command, and not the daemon")]

pub mod command;
mod files;
mod interim;
mod manual;
mod overrides;
mod packages;
mod service;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::platform::linux::command::CommandError;
use crate::platform::linux::files::remove_file_if_present;
use crate::platform::linux::machine;
use crate::platform::net::firewall::FirewallError;

use service::Enable;
pub use service::Start;

#[derive(Debug, thiserror::Error)]
pub enum InstallError {
    #[error("only root may do this; try again with sudo")]
    NotRoot,
    #[error(
        "{path} belongs to the package {package}; use the package manager, or remove that package first"
    )]
    Packaged { path: &'static str, package: String },
    #[error("cannot {verb} {}", path.display())]
    File { verb: &'static str, path: PathBuf, source: io::Error },
    #[error(
        "installed, but not started: another program is listening on port {0}. `ss -ltnp` shows which; \
        stop it, then run `systemctl start ecs`"
    )]
    PortTaken(u16),
    #[error("cannot remove the temporary redirect of 169.254.170.2")]
    Redirect(#[source] FirewallError),
    #[error(transparent)]
    HostCommand(#[from] CommandError),
}

/// Installs the running program without a package, and enables it.
pub async fn install(commands: clap::Command, start: Start) -> Result<(), InstallError> {
    begin()?;
    packages::refuse_owned_files().await?;
    files::write(Path::new("/"), manual::Layout::of_this_host(), commands)?;
    print_progress(format_args!("Installed {} and its units", files::PROGRAM));
    activate(start, Enable::Always).await
}

pub async fn uninstall(commands: clap::Command) -> Result<(), InstallError> {
    begin()?;
    packages::refuse_owned_files().await?;
    // Without the program, whatever is called ecs.service is not ours to stop.
    if !Path::new(files::PROGRAM).exists() {
        print_progress(format_args!("Nothing to remove: there is no {}", files::PROGRAM));
        return Ok(());
    }
    service::stop_and_disable().await?;
    files::remove(commands)?;
    service::reload().await
}

/// Lays out the files of a package under `root`, and changes nothing else.
pub fn stage(root: &Path, commands: clap::Command) -> Result<(), InstallError> {
    files::write(root, manual::Layout::Standard, commands)
}

/// Runs once a package's files are in place, on a first install and on an upgrade.
pub async fn after_unpacking() -> Result<(), InstallError> {
    begin()?;
    files::restore_units()?;
    activate(Start::IfItWasRunning, Enable::IfItWas).await
}

pub async fn before_removal() -> Result<(), InstallError> {
    begin()?;
    service::stop_and_disable().await
}

async fn activate(start: Start, enable: Enable) -> Result<(), InstallError> {
    packages::forget_upstreams_deb()?;
    overrides::set_aside()?;
    service::take_over(start, enable).await?;
    files::index_catalog().await;
    Ok(())
}

fn begin() -> Result<(), InstallError> {
    // Hardened hosts give root a umask under which no other user could run the program.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if machine::is_root() { Ok(()) } else { Err(InstallError::NotRoot) }
}

/// Ignores write errors: a closed pipe must not abort between stopping one agent and starting the next.
fn print_progress(line: impl Display) {
    let _ = writeln!(io::stdout(), "ecsd: {line}");
}

fn cannot(verb: &'static str, path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> InstallError {
    move |source| InstallError::File { verb, path: path.as_ref().to_owned(), source }
}

fn remove_if_present(path: impl AsRef<Path>) -> Result<(), InstallError> {
    remove_file_if_present(path.as_ref()).map_err(cannot("remove", path))
}
