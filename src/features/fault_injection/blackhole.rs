//! Drops the packets to one port, with an iptables chain that is named as upstream names it.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;

use super::Network;
use crate::domain::config::{TASK_ADDRESS, TASK_PORT};
use crate::platform::linux::command::CommandError;
use crate::platform::net::firewall::{Family, Table};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
}

/// Displayed as the name of its chain.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Blackhole {
    pub direction: Direction,
    pub protocol: Transport,
    pub port: u16,
}

impl fmt::Display for Blackhole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.direction, self.protocol, self.port)
    }
}

impl Blackhole {
    fn of_chain(name: &str) -> Option<Self> {
        let (direction, rest) = name.split_once('-')?;
        let (protocol, port) = rest.split_once('-')?;
        Some(Self {
            direction: direction.parse().ok()?,
            protocol: protocol.parse().ok()?,
            port: port.parse().ok()?,
        })
    }

    /// The rule that leads to its chain, without its verb.
    fn jump(self) -> String {
        let parent = if self.direction == Direction::Egress { "OUTPUT" } else { "INPUT" };
        format!("{parent} -j {self}")
    }

    fn is_active_in(self, rules: &[String]) -> bool {
        rules.contains(&format!("-A {}", self.jump()))
    }

    pub async fn is_running(self, network: &Network) -> Result<bool, CommandError> {
        Ok(self.is_active_in(&filter(network, Family::V4).rules().await?))
    }

    /// Changes nothing if it is running already.
    pub async fn start(self, network: &Network, exempt: &[IpNet]) -> Result<(), CommandError> {
        if self.is_running(network).await? {
            return Ok(());
        }
        let install = async {
            // IPv4 comes last, so that a blackhole that is reported as running is complete.
            for table in filters(network).rev() {
                let change = async {
                    let mut lines = self.delete_jump_rules(&table.rules().await?);
                    lines.extend(self.rules(table.family, exempt));
                    table.change(&lines).await
                };
                ignore_optional_ipv6_error(network, table.family, change.await)?;
            }
            Ok(())
        };
        let result = install.await;
        if result.is_err() {
            let _ = remove(network, |other| other == self).await;
        }
        result
    }

    fn rules(self, family: Family, exempt: &[IpNet]) -> Vec<String> {
        // The task must be able to end the fault.
        let agent = (self.direction == Direction::Egress && self.port == 80)
            .then(|| IpAddr::V4(TASK_ADDRESS).into());
        let exempt = exempt.iter().chain(&agent).filter(|it| Family::of(it.addr()) == family);
        let peer = if self.direction == Direction::Egress { "-d" } else { "-s" };
        let matching = format!("-A {self} -p {} --dport {}", self.protocol, self.port);
        let mut lines = vec![format!(":{self} - [0:0]")];
        // On the host, requests to the agent have been redirected by the time that they get here.
        if self.port == TASK_PORT && family == Family::V4 {
            lines.push(format!("{matching} -m conntrack --ctorigdst {TASK_ADDRESS} -j RETURN"));
        }
        // ACCEPT would let these addresses past the rest of the host's firewall.
        lines.extend(exempt.map(|network| format!("{matching} {peer} {network} -j RETURN")));
        lines.extend([format!("{matching} -j DROP"), format!("-I {}", self.jump())]);
        lines
    }

    fn delete_jump_rules(self, rules: &[String]) -> Vec<String> {
        let jumps = rules.iter().filter(|rule| **rule == format!("-A {}", self.jump()));
        jumps.map(|_| format!("-D {}", self.jump())).collect()
    }
}

/// Removes the chosen blackholes, complete or not. Both address families are tried, even if one fails.
pub async fn remove(
    network: &Network,
    is_chosen: impl Fn(Blackhole) -> bool,
) -> Result<(), CommandError> {
    let mut result = Ok(());
    for table in filters(network) {
        let removal = async {
            let (rules, mut lines) = (table.rules().await?, Vec::new());
            let present =
                rules.iter().filter_map(|rule| Blackhole::of_chain(rule.strip_prefix("-N ")?));
            for blackhole in present.filter(|&it| is_chosen(it)) {
                lines.extend(blackhole.delete_jump_rules(&rules));
                lines.extend([format!("-F {blackhole}"), format!("-X {blackhole}")]);
            }
            table.change(&lines).await
        };
        result = result.and(ignore_optional_ipv6_error(network, table.family, removal.await));
    }
    result
}

fn ignore_optional_ipv6_error(
    network: &Network,
    family: Family,
    result: Result<(), CommandError>,
) -> Result<(), CommandError> {
    match result {
        Err(error) if family == Family::V6 && !network.needs_ipv6 => {
            tracing::warn!("Cannot change the blackholes for IPv6: {error}");
            Ok(())
        }
        result => result,
    }
}

fn filter(network: &Network, family: Family) -> Table<'_> {
    Table { namespace: &network.namespace, family, name: "filter" }
}

fn filters(network: &Network) -> impl DoubleEndedIterator<Item = Table<'_>> {
    let families = [Family::V4, Family::V6].into_iter().filter(|family| family.is_supported());
    Vec::from_iter(families.map(|family| filter(network, family))).into_iter()
}
