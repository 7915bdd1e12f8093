//! A second redirect for 169.254.170.2, which takes precedence while the Go agent is being replaced.
//!
//! Its target is not a loopback address, because `ecs-init` turns `route_localnet` off as it stops.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::{Family, FirewallError};
use crate::domain::config::{TASK_ADDRESS, TASK_PORT};
use crate::platform::net::host_routes::Ipv4Routes;
use crate::platform::net::{Netlink, Target};

/// The host has this address from [`add_redirect`] until [`remove_all`].
pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 170, 254);
/// The host's own requests need some route. This one is wider than the one that `ecs-init` deletes.
const ROUTE: Ipv4Net = Ipv4Net::new_assert(TASK_ADDRESS, 31);

/// Each rule's table, and its text as `iptables-save` spells it.
fn rules() -> [(&'static str, String); 4] {
    let accept = |chain| {
        let to = format!("-d {ADDRESS}/32 -p tcp -m tcp --dport {TASK_PORT}");
        ("filter", format!("{chain} {to} -m conntrack --ctstate DNAT -j ACCEPT"))
    };
    let redirect = |chain| {
        let to = format!("-d {TASK_ADDRESS}/32 -p tcp -m tcp --dport 80");
        ("nat", format!("{chain} {to} -j DNAT --to-destination {ADDRESS}:{TASK_PORT}"))
    };
    [accept("INPUT"), accept("OUTPUT"), redirect("PREROUTING"), redirect("OUTPUT")]
}

/// New connections go to [`ADDRESS`] from now on. Open ones are not disturbed.
pub async fn add_redirect() -> Result<(), FirewallError> {
    let host = Netlink::in_host().await?;
    let loopback = host.link("lo").await?;
    host.add_local_address(&loopback, ADDRESS).await?;
    if !Ipv4Routes::read().await?.has_default() {
        host.add_route(ROUTE.into(), Target::Link(&loopback)).await?;
    }
    change("-I", |_, is_present| !is_present).await
}

/// The address and the rules that admit it stay, for the connections that are open.
pub async fn remove_redirect() -> Result<(), FirewallError> {
    change("-D", |table, is_present| is_present && table == "nat").await
}

pub async fn has_redirect() -> Result<bool, FirewallError> {
    let listing = Family::V4.listing(rules()).await?;
    Ok(rules().iter().any(|(table, rule)| *table == "nat" && listing.contains(rule)))
}

pub async fn remove_all() -> Result<(), FirewallError> {
    remove_redirect().await?;
    change("-D", |_, is_present| is_present).await?;
    let host = Netlink::in_host().await?;
    let loopback = host.link("lo").await?;
    host.delete_route(ROUTE.into(), Target::Link(&loopback)).await?;
    Ok(host.delete_address(&loopback, ADDRESS.into()).await?)
}

/// `applies` gets a rule's table, and whether the host has the rule.
async fn change(action: &str, applies: impl Fn(&str, bool) -> bool) -> Result<(), FirewallError> {
    let (listing, mut script) = (Family::V4.listing(rules()).await?, String::new());
    for table in ["filter", "nat"] {
        let chosen = (rules().into_iter())
            .filter(|(its, rule)| *its == table && applies(table, listing.contains(rule)));
        let commands: String = chosen.map(|(_, rule)| format!("{action} {rule}\n")).collect();
        if !commands.is_empty() {
            script += &format!("*{table}\n{commands}COMMIT\n");
        }
    }
    if !script.is_empty() {
        Family::V4.tool("-restore").args(["-w", "--noflush"]).input(script).run().await?;
    }
    Ok(())
}
