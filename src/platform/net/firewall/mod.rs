//! The host's firewall rules: they redirect tasks to the task port, and block other hosts.

pub mod interim;
mod loopback;
mod rules;
mod table;

use std::net::IpAddr;
use std::path::Path;
use std::{fs, io};

use tokio::sync::Mutex;

pub use self::table::Table;
use super::host_routes::Ipv4Routes;
use super::nftables::{self, Generation, TABLE};
use super::{DOCKER_BRIDGE, NetError, bridge_guard, host_routes};
use crate::domain::config::{Firewall, TASK_ADDRESS};
use crate::platform::linux::blocking;
use crate::platform::linux::command::{CommandError, HostCommand};

const ROUTE_LOCALNET: &str = "/proc/sys/net/ipv4/conf/all/route_localnet";
const DEFAULT_ROUTE_LOCALNET: &str = "/proc/sys/net/ipv4/conf/default/route_localnet";

#[derive(Debug, thiserror::Error)]
pub enum FirewallError {
    #[error(transparent)]
    HostCommand(#[from] CommandError),
    #[error(transparent)]
    Net(#[from] NetError),
    #[error("cannot access {path}")]
    Kernel { path: String, source: io::Error },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// A kernel can be booted without IPv6.
    pub fn is_supported(self) -> bool {
        self == Self::V4 || kernel_has("/proc/net/if_inet6")
    }

    fn tool(self, suffix: &str) -> HostCommand {
        HostCommand::new(&format!(
            "{}{suffix}",
            if self == Self::V4 { "iptables" } else { "ip6tables" }
        ))
    }

    /// The output of `iptables-save`. It may lack rules other than those `of_interest`, which are by table.
    async fn listing(
        self,
        of_interest: impl IntoIterator<Item = (&'static str, String)>,
    ) -> Result<String, CommandError> {
        let listing = self.tool("-save").run().await?;
        // A table with a rule that only `nft` can express is left out, and not as an error.
        if !listing.lines().any(|line| line.starts_with("# Table") && line.contains("incompatible"))
        {
            return Ok(listing);
        }
        let (mut listing, mut section) = (String::new(), "");
        for (table, rule) in of_interest {
            if std::mem::replace(&mut section, table) != table {
                listing += &format!("COMMIT\n*{table}\n");
            }
            match self.tool("").args(["-w", "-t", table, "-C"]).args(rule.split(' ')).run().await {
                Err(CommandError::Failed { code: Some(1), .. }) => {}
                found => listing += &found.map(|_| format!("-A {rule}\n"))?,
            }
        }
        Ok(listing)
    }

    async fn changes(self, config: Option<Firewall>) -> Result<rules::Changes, CommandError> {
        if !self.is_supported() {
            return Ok(rules::Changes::default());
        }
        let ours = rules::all(self, bridge_guard::custom_bridge().as_deref());
        let mut listing = self.listing(ours).await?;
        // Containers that outlive the agent must not gain the instance's role, so that block is not removed.
        if config.is_none() && bridge_guard::has_containers() {
            listing = listing.replace(&format!("-A {}", rules::imds_block_rule(self)), "");
        }
        Ok(rules::changes(self, config, bridge_guard::custom_bridge().as_deref(), &listing))
    }

    /// Returns how many rules were missing.
    async fn reconcile(self, config: Option<Firewall>) -> Result<usize, CommandError> {
        let changes = self.changes(config).await?;
        if !changes.script.is_empty() {
            self.tool("-restore").args(["-w", "--noflush"]).input(changes.script).run().await?;
        }
        Ok(changes.added)
    }
}

/// Installs the rules, sysctls and route, and returns how many rules were missing.
pub async fn ensure(config: Firewall, check_rules: bool) -> Result<usize, FirewallError> {
    let reconcile = async |family: Family| match check_rules {
        true => family.reconcile(Some(config)).await,
        false => Ok(0),
    };
    // Not fatal: iptables has the same rules, and the bridge guard reports a kernel without nftables.
    if check_rules && let Err(error) = loopback::set(config.protect_loopback).await {
        tracing::debug!("Cannot set the nftables table `ip {TABLE}`: {error}");
    }
    let mut missing = reconcile(Family::V4).await?;
    set_kernel(ROUTE_LOCALNET, "1")?;
    if lacks_task_route().await? {
        host_routes::add_loopback_route(TASK_ADDRESS).await?;
    }
    // Neither of these may keep the other from being applied.
    let ignored = ignore_router_advertisements(DOCKER_BRIDGE);
    missing += reconcile(Family::V6).await?;
    ignored.map(|()| missing)
}

/// A task must not be able to pose as the host's IPv6 router. Without IPv6 there is no such setting.
pub fn ignore_router_advertisements(bridge: &str) -> Result<(), FirewallError> {
    let setting = format!("/proc/sys/net/ipv6/conf/{bridge}/accept_ra");
    if kernel_has(&setting) { set_kernel(&setting, "0") } else { Ok(()) }
}

/// A counter that changes with any rule, read without running a program. `None` where iptables uses the
/// legacy backend, as on Amazon Linux 2.
pub async fn generation() -> Option<Generation> {
    #[expect(clippy::disallowed_methods, reason = "it runs on the blocking pool")]
    let is_in_use = |path| fs::read(path).is_ok_and(|names| !names.is_empty());
    let lists = ["/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"];
    match blocking::run(move || lists.into_iter().any(is_in_use)).await {
        true => None,
        false => Generation::current().await.ok(),
    }
}

pub struct Missing {
    /// What [`ensure`] would have to add for tasks to reach their port.
    pub rules: Vec<String>,
    /// Tasks work without the guard, and not every kernel supports it.
    pub bridge_guard: bool,
}

/// Changes nothing.
pub async fn missing(config: Firewall) -> Result<Missing, FirewallError> {
    let mut missing = Vec::new();
    for (family, name) in [(Family::V4, "IPv4"), (Family::V6, "IPv6")] {
        let count = family.changes(Some(config)).await?.added;
        missing.extend((count > 0).then(|| format!("{count} of the {name} rules")));
    }
    missing.extend((kernel(ROUTE_LOCALNET)? != "1").then(|| "route_localnet=1".to_owned()));
    missing.extend(lacks_task_route().await?.then(|| format!("a route to {TASK_ADDRESS}")));
    let has_guard = nftables::has_table(nftables::Family::Bridge).await.unwrap_or(false);
    Ok(Missing { rules: missing, bridge_guard: !has_guard })
}

/// Whether the rule that blocks the introspection port exempts such a connection.
pub async fn introspection_allows(client: IpAddr, server: IpAddr) -> bool {
    client.is_loopback()
        || client == server
        || matches!(client, IpAddr::V4(client) if host_routes::link_to(client).await.is_some_and(|link| link == DOCKER_BRIDGE))
}

/// Whether the rule that blocks the introspection port is installed for this client's address family. If so,
/// a client that it would drop was let in by an operator's rule. If not, the rules were flushed.
pub async fn has_drop_rule(client: IpAddr) -> bool {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let check = Family::of(client.to_canonical()).tool("").args(["-w", "-C"]);
    check.args(rules::introspection_drop_rule().split(' ')).run().await.is_ok()
}

/// Undoes [`ensure`], whatever the settings were. Continues after failures, and returns the first.
pub async fn remove() -> Result<(), FirewallError> {
    let mut result =
        kernel(DEFAULT_ROUTE_LOCALNET).and_then(|default| set_kernel(ROUTE_LOCALNET, &default));
    for family in [Family::V4, Family::V6] {
        result = result.and(family.reconcile(None).await.map(drop).map_err(Into::into));
    }
    if Ipv4Routes::read().await.is_ok_and(|routes| routes.has_host_route(TASK_ADDRESS)) {
        result =
            result.and(host_routes::delete_loopback_route(TASK_ADDRESS).await.map_err(Into::into));
    }
    // Tasks that outlive the agent keep sending their credential ids, which become valid again when it
    // returns.
    let unused_guard = (!bridge_guard::has_containers()).then_some(nftables::Family::Bridge);
    for family in [nftables::Family::Ipv4].into_iter().chain(unused_guard) {
        let deleted = nftables::delete_table(family).await;
        result =
            result.and(deleted.map_err(|it| NetError::of("delete an nftables table")(it).into()));
    }
    result
}

/// The host's own packets are routed before they are redirected, so some route must match.
async fn lacks_task_route() -> Result<bool, NetError> {
    let routes = Ipv4Routes::read().await?;
    Ok(!routes.has_default() && !routes.has_host_route(TASK_ADDRESS))
}

#[expect(clippy::disallowed_methods, reason = "a small file of /proc that takes no lock")]
fn kernel_has(path: &str) -> bool {
    Path::new(path).exists()
}

#[expect(clippy::disallowed_methods, reason = "a small file of /proc that takes no lock")]
fn kernel(path: &str) -> Result<String, FirewallError> {
    let text = fs::read_to_string(path)
        .map_err(|source| FirewallError::Kernel { path: path.to_owned(), source })?;
    Ok(text.trim().to_owned())
}

#[expect(clippy::disallowed_methods, reason = "a small file of /proc that takes no lock")]
fn set_kernel(path: &str, value: &str) -> Result<(), FirewallError> {
    if kernel(path)? == value {
        return Ok(());
    }
    fs::write(path, value).map_err(|source| FirewallError::Kernel { path: path.to_owned(), source })
}
