//! The host's firewall: it leads tasks to the task port, and keeps other hosts out.

mod generation;
mod rules;

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use super::{Namespace, host_routes};
use crate::config::{Firewall, TASK_ADDRESS};
use crate::tool::{Tool, ToolError};

pub use generation::Generation;

const ROUTE_LOCALNET: &str = "/proc/sys/net/ipv4/conf/all/route_localnet";
const DEFAULT_ROUTE_LOCALNET: &str = "/proc/sys/net/ipv4/conf/default/route_localnet";
const DOCKER_BRIDGE: &str = "docker0";

#[derive(Debug, thiserror::Error)]
pub enum FirewallError {
    #[error(transparent)]
    Tool(#[from] ToolError),
    #[error("cannot use {path}")]
    Kernel { path: String, source: io::Error },
    #[error("cannot enter the task's network namespace")]
    Namespace(#[source] io::Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    V4,
    V6,
}

impl Family {
    fn tool(self, suffix: &str) -> Tool {
        Tool::new(&format!("{}{suffix}", if self == Self::V4 { "iptables" } else { "ip6tables" }))
    }

    async fn listing(self) -> Result<String, ToolError> {
        let listing = self.tool("-save").run().await?;
        // A table with a rule that only `nft` can express is left out, and not as an error.
        if !listing.lines().any(|line| line.starts_with("# Table") && line.contains("incompatible"))
        {
            return Ok(listing);
        }
        let (mut listing, mut section) = (String::new(), "");
        for (table, rule) in rules::all(self) {
            if std::mem::replace(&mut section, table) != table {
                listing += &format!("COMMIT\n*{table}\n");
            }
            match self.tool("").args(["-w", "-t", table, "-C"]).args(rule.split(' ')).run().await {
                Err(ToolError::Failed { code: Some(1), .. }) => {}
                found => listing += &found.map(|_| format!("-A {rule}\n"))?,
            }
        }
        Ok(listing)
    }

    async fn changes(self, config: Option<Firewall>) -> Result<rules::Changes, ToolError> {
        if self == Self::V6 && !Path::new("/proc/net/if_inet6").exists() {
            return Ok(rules::Changes::default());
        }
        Ok(rules::changes(self, config, &self.listing().await?))
    }

    /// Returns how many rules were missing.
    async fn mend(self, config: Option<Firewall>) -> Result<usize, ToolError> {
        let changes = self.changes(config).await?;
        if !changes.script.is_empty() {
            self.tool("-restore").args(["-w", "--noflush"]).input(changes.script).run().await?;
        }
        Ok(changes.added)
    }
}

/// Makes the host as it should be, and returns how many rules were missing.
pub async fn ensure(config: Firewall, check_rules: bool) -> Result<usize, FirewallError> {
    let mend = async |family: Family| match check_rules {
        true => family.mend(Some(config)).await,
        false => Ok(0),
    };
    let mut missing = mend(Family::V4).await?;
    set_kernel(ROUTE_LOCALNET, "1")?;
    if lacks_task_route() {
        task_route("replace").await?;
    }
    // Last, because a host without ip6tables must still get the rest.
    missing += mend(Family::V6).await?;
    // A task must not be able to pose as the host's IPv6 router.
    let router_adverts = format!("/proc/sys/net/ipv6/conf/{DOCKER_BRIDGE}/accept_ra");
    if Path::new(&router_adverts).exists() {
        set_kernel(&router_adverts, "0")?;
    }
    Ok(missing)
}

/// What [`ensure`] would have to add for tasks to reach their port safely. It changes nothing.
pub async fn missing(config: Firewall) -> Result<Vec<String>, FirewallError> {
    let mut missing = Vec::new();
    for (family, name) in [(Family::V4, "IPv4"), (Family::V6, "IPv6")] {
        let count = family.changes(Some(config)).await?.added;
        missing.extend((count > 0).then(|| format!("{count} of the {name} rules")));
    }
    missing.extend((kernel(ROUTE_LOCALNET)? != "1").then(|| "route_localnet=1".to_owned()));
    missing.extend(lacks_task_route().then(|| format!("a route to {TASK_ADDRESS}")));
    Ok(missing)
}

/// Whether the shield of the introspection port lets such a connection through.
pub fn shield_admits(client: IpAddr, server: IpAddr) -> bool {
    client.is_loopback()
        || client == server
        || matches!(client, IpAddr::V4(client) if host_routes::is_behind(DOCKER_BRIDGE, client))
}

/// Undoes [`ensure`], whatever the settings were. It goes on past failures and returns the first.
pub async fn remove() -> Result<(), FirewallError> {
    let mut result =
        kernel(DEFAULT_ROUTE_LOCALNET).and_then(|default| set_kernel(ROUTE_LOCALNET, &default));
    for family in [Family::V4, Family::V6] {
        result = result.and(family.mend(None).await.map(drop).map_err(Into::into));
    }
    if host_routes::has_own(TASK_ADDRESS) {
        result = result.and(task_route("del").await.map_err(Into::into));
    }
    result
}

/// Replaces a task's tables that `rules` names, in one step, for the address family of `family`.
pub async fn replace_rules(
    namespace: &Namespace,
    family: IpAddr,
    rules: &str,
) -> Result<(), FirewallError> {
    let family = if family.is_ipv4() { Family::V4 } else { Family::V6 };
    let restore = family.tool("-restore").arg("-w").input(rules.to_owned());
    let runtime = tokio::runtime::Handle::current();
    let start = move || {
        let _runtime = runtime.enter();
        Ok(restore.start())
    };
    namespace.run(start).await.map_err(FirewallError::Namespace)??.finish().await?;
    Ok(())
}

/// The host's own packets are routed before they are redirected, so some route must match.
fn lacks_task_route() -> bool {
    !host_routes::has_ipv4_default() && !host_routes::has_own(TASK_ADDRESS)
}

async fn task_route(verb: &str) -> Result<(), ToolError> {
    let route = ["route", verb, &format!("{TASK_ADDRESS}/32"), "dev", "lo"];
    Tool::new("ip").args(route).run().await.map(drop)
}

fn kernel(path: &str) -> Result<String, FirewallError> {
    let text = fs::read_to_string(path)
        .map_err(|source| FirewallError::Kernel { path: path.to_owned(), source })?;
    Ok(text.trim().to_owned())
}

fn set_kernel(path: &str, value: &str) -> Result<(), FirewallError> {
    if kernel(path)? == value {
        return Ok(());
    }
    fs::write(path, value).map_err(|source| FirewallError::Kernel { path: path.to_owned(), source })
}
