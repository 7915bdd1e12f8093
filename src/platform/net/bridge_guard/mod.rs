//! Keeps the containers on a bridge from diverting or reading each other's requests to the agent.
//!
//! Docker lets a container send any frame, and creates its port and starts its process in one call, so the
//! agent learns of a port only as it comes up. There are therefore two kinds of rules. Rules for requests
//! need only the bridge's address. Rules for replies need each port's addresses, and drop a reply until those
//! are known; TCP then retransmits it.
//!
//! Ports are keyed by interface index, which the kernel does not reuse. So rules that went stale while the
//! agent was down do not affect a new container.

mod ports;
mod rules;

use std::net::Ipv4Addr;
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use rtnetlink::MulticastGroup;
use rustix::io::Errno;

use self::ports::Ports;
use self::rules::Layout;
use super::netlink::{self, unless};
use super::nftables::{Family, Generation, TABLE, Watch};
use super::{AWSVPC_BRIDGE, DOCKER_BRIDGE, NetError, Netlink, host_routes};
use crate::domain::task::Mac;
use crate::platform::linux::run_files::RunFile;

pub use rules::REPLY_PRIORITY;

/// Keeps the agent from spinning against a program that removes the table as fast as it is made.
const RESTORE_DELAY: Duration = Duration::from_millis(20);

const CUSTOM_BRIDGE: RunFile = RunFile("docker-bridge");

pub struct BridgeGuard {
    host: Netlink,
    link_changes: BoxStream<'static, ()>,
    rule_changes: Watch,
    custom_bridge: Option<String>,
    ports: Ports,
    /// The installed rules. Valid only while the kernel is still at this generation.
    installed: Option<(Layout, Generation)>,
}

impl BridgeGuard {
    pub async fn open() -> Result<Self, NetError> {
        let groups = &[MulticastGroup::Link, MulticastGroup::Ipv4Ifaddr];
        let (host, link_changes) = Netlink::subscribe(netlink::host()?, groups).await?;
        let rule_changes = Watch::open().await.map_err(NetError::of("watch nftables"))?;
        let (custom_bridge, ports) = (CUSTOM_BRIDGE.read(), Ports::load());
        Ok(Self { host, link_changes, rule_changes, custom_bridge, ports, installed: None })
    }

    /// Docker can be configured with another bridge, which is found by the route to a bridge task's address.
    pub async fn include_bridge_of(&mut self, task: Ipv4Addr) {
        if let Some(name) = host_routes::link_to(task).await.filter(|name| name != DOCKER_BRIDGE) {
            CUSTOM_BRIDGE.write(&name);
            self.custom_bridge = Some(name);
        }
    }

    /// Brings the rules in line with the bridges as they are now.
    pub async fn update(&mut self) -> Result<(), NetError> {
        while let Some(Some(())) = self.link_changes.next().now_or_never() {}
        let links = self.host.links().await?;
        let is_guarded = |name: &str| {
            [DOCKER_BRIDGE, AWSVPC_BRIDGE].contains(&name)
                || self.custom_bridge.as_deref() == Some(name)
        };
        let bridges: Vec<_> = links.iter().filter(|link| is_guarded(&link.name)).collect();
        let mut gateways = Vec::new();
        for bridge in &bridges {
            gateways.extend(self.host.ipv4_addresses(bridge.index).await?);
        }
        let is_bridge = |index| bridges.iter().any(|bridge| bridge.index == index);
        let ports = links.iter().filter(|link| link.controller.is_some_and(is_bridge));
        self.ports.update(&self.host, &ports.collect::<Vec<_>>()).await?;

        let layout = Layout::new(gateways, &self.ports);
        let generation = Generation::current().await.map_err(NetError::of("use nftables"))?;
        if self.installed.as_ref().is_some_and(|it| (&it.0, it.1) == (&layout, generation)) {
            return Ok(());
        }
        let action = format!("update the nftables table `bridge {TABLE}`");
        layout.batch().commit().await.map_err(NetError::of(action))?;
        self.pin_ports(&layout).await?;
        // A container may have sent forged ARP before its port was known.
        for bridge in bridges {
            self.host.delete_spoofed_neighbours(bridge, &layout.macs_by_ip()).await?;
        }
        self.installed = Some((layout, generation.next()));
        Ok(())
    }

    /// No rule can keep a bridge from learning the source of an STP or LLDP frame.
    async fn pin_ports(&mut self, layout: &Layout) -> Result<(), NetError> {
        let was_known = |port| self.installed.iter().any(|it| it.0.macs_by_port.contains_key(port));
        let new: Vec<_> = layout.macs_by_port.keys().filter(|port| !was_known(port)).collect();
        for &port in new {
            unless(Errno::NODEV, self.host.stop_learning(port).await)?;
        }
        // While learning was on, a new port could move even a static FDB entry, so check every entry again.
        let pinned = self.host.pinned_macs().await?;
        for (&mac, &port) in &layout.ports_by_mac {
            if !pinned.contains(&(mac, port)) {
                unless(Errno::NODEV, self.host.pin_mac(port, Mac(mac)).await)?;
            }
        }
        Ok(())
    }

    /// Returns once [`Self::update`] may have work to do.
    pub async fn until_change(&mut self) {
        loop {
            tokio::select! {
                _ = self.link_changes.next() => return,
                () = self.rule_changes.until_change(Family::Bridge) => {}
            }
            // The guard is also notified of its own changes.
            if Generation::current().await.ok() != self.installed.as_ref().map(|it| it.1) {
                return tokio::time::sleep(RESTORE_DELAY).await;
            }
        }
    }
}

/// Whether the guard last knew of any container.
pub fn has_containers() -> bool {
    !Ports::load().containers.is_empty()
}

/// The bridge that Docker is configured with in place of its own, once a task has used it in this boot.
pub fn custom_bridge() -> Option<String> {
    CUSTOM_BRIDGE.read()
}
