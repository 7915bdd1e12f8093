//! `proxyConfiguration`: redirects an awsvpc task's TCP traffic to a sidecar proxy.
//!
//! The chains are those of AWS's CNI plugin, so that the Go agent can remove them after a hand-back.

use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;

use async_trait::async_trait;
use ipnet::IpNet;

use super::{Capability, Feature, FeatureError, pause};
use crate::domain::config::{IMDS_IPV4, TASK_ADDRESS};
use crate::domain::task::{ProxyConfiguration, RequiredCapability, Task, TaskSpec};
use crate::domain::util::parse_network;
use crate::platform::docker::Docker;
use crate::platform::net::firewall::{Family, Table};

const EGRESS: &str = "APPMESH_EGRESS";
const INGRESS: &str = "APPMESH_INGRESS";

#[derive(Debug, PartialEq, thiserror::Error)]
enum ProxyError {
    #[error("the proxyConfiguration has the type {0:?}, and only APPMESH is known")]
    Type(String),
    #[error("a proxyConfiguration needs networkMode=awsvpc, with an IPv4 address")]
    Network,
    #[error("the proxyConfiguration lacks {0}")]
    Missing(&'static str),
    #[error("the proxyConfiguration has an invalid {name}: {value:?}")]
    Invalid { name: &'static str, value: String },
}

pub struct AppMesh {
    pub docker: Docker,
}

/// The rules of both chains.
struct Redirect {
    egress: Vec<String>,
    ingress: Vec<String>,
}

impl Redirect {
    fn of(spec: &TaskSpec) -> Result<Option<Self>, ProxyError> {
        let Some(proxy) = &spec.proxy else { return Ok(None) };
        if spec.eni.as_ref().is_none_or(|eni| eni.is_ipv6_only()) {
            return Err(ProxyError::Network);
        }
        Self::parse(proxy).map(Some)
    }

    fn parse(proxy: &ProxyConfiguration) -> Result<Self, ProxyError> {
        if proxy.kind != "APPMESH" {
            return Err(ProxyError::Type(proxy.kind.clone()));
        }
        let id = |name| single(proxy, name, |text| text.parse::<u32>().ok());
        let port = |name| single(proxy, name, |text| text.parse::<NonZeroU16>().ok());
        let owners = [("uid", id("IgnoredUID")?), ("gid", id("IgnoredGID")?)].into_iter();
        let mut egress: Vec<_> = owners
            .filter_map(|(kind, id)| Some(format!("-m owner --{kind}-owner {} -j RETURN", id?)))
            .collect();
        // The proxy's own connections would come back to it.
        if egress.is_empty() {
            return Err(ProxyError::Missing("IgnoredUID or IgnoredGID"));
        }
        let ports = list(proxy, "EgressIgnoredPorts", port_range)?;
        egress.extend(ports.iter().map(|ports| format!("-p tcp --dport {ports} -j RETURN")));
        let always = [TASK_ADDRESS, IMDS_IPV4].map(|it| IpNet::from(IpAddr::V4(it)));
        let networks = list(proxy, "EgressIgnoredIPs", parse_network)?.into_iter().chain(always);
        let networks = networks.filter(|network| network.addr().is_ipv4());
        egress.extend(networks.map(|network| format!("-p tcp -d {network} -j RETURN")));
        let listener = port("ProxyEgressPort")?.ok_or(ProxyError::Missing("ProxyEgressPort"))?;
        egress.push(format!("-p tcp -j REDIRECT --to-ports {listener}"));

        let listener = port("ProxyIngressPort")?;
        let ingress = list(proxy, "AppPorts", port_range)?.into_iter().map(|ports| {
            let listener = listener.ok_or(ProxyError::Missing("ProxyIngressPort"))?;
            Ok(format!("-p tcp --dport {ports} -j REDIRECT --to-ports {listener}"))
        });
        Ok(Self { egress, ingress: ingress.collect::<Result<_, _>>()? })
    }

    /// The changes to a `nat` table that has the rules `present`, which may be another feature's.
    fn changes(&self, present: &[String]) -> Vec<String> {
        let chains = [
            (EGRESS, &self.egress, "OUTPUT -p tcp -m addrtype ! --dst-type LOCAL"),
            (INGRESS, &self.ingress, "PREROUTING -p tcp -m addrtype ! --src-type LOCAL"),
        ];
        let mut lines = Vec::new();
        for (chain, rules, entry) in chains.into_iter().filter(|(_, rules, _)| !rules.is_empty()) {
            lines.push(format!(":{chain} - [0:0]"));
            lines.extend(rules.iter().map(|rule| format!("-A {chain} {rule}")));
            lines.extend(
                Some(format!("-A {entry} -j {chain}")).filter(|jump| !present.contains(jump)),
            );
        }
        lines
    }
}

/// A property whose values are separated by commas.
fn list<T>(
    proxy: &ProxyConfiguration,
    name: &'static str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Vec<T>, ProxyError> {
    proxy
        .values(name)
        .map(|value| parse(value).ok_or_else(|| ProxyError::Invalid { name, value: value.into() }))
        .collect()
}

fn single<T: Copy>(
    proxy: &ProxyConfiguration,
    name: &'static str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, ProxyError> {
    match list(proxy, name, parse)?[..] {
        [] => Ok(None),
        [value] => Ok(Some(value)),
        _ => Err(ProxyError::Invalid { name, value: proxy.properties[name].clone() }),
    }
}

/// A port or a range, as iptables writes it.
fn port_range(text: &str) -> Option<String> {
    let (low, high) = text.split_once([':', '-']).unwrap_or((text, text));
    let (low, high): (NonZeroU16, NonZeroU16) = (low.parse().ok()?, high.parse().ok()?);
    (low <= high).then(|| format!("{low}:{high}"))
}

#[async_trait]
impl Feature for AppMesh {
    fn capabilities(&self) -> Vec<Capability> {
        vec![Capability::new("aws-appmesh")]
    }

    fn provides(&self, required: &RequiredCapability) -> bool {
        *required == RequiredCapability::AppMesh
    }

    async fn prepare(&self, task: &Task) -> Result<(), FeatureError> {
        // A task that runs has its rules, whatever is known of its configuration.
        if !task.has_active_containers() {
            Redirect::of(&task.spec)?;
        }
        Ok(())
    }

    /// The rules belong to the namespace and disappear with it, so there is nothing to undo.
    async fn set_up_network(
        &self,
        task: &Task,
        index: usize,
    ) -> Result<Option<Ipv4Addr>, FeatureError> {
        if let Some(redirect) = Redirect::of(&task.spec)? {
            let namespace = &pause::network_of(&self.docker, task, index).await?;
            let table = Table { namespace, family: Family::V4, name: "nat" };
            table.change(&redirect.changes(&table.rules().await?)).await?;
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(properties: &[(&str, &str)]) -> Result<Redirect, ProxyError> {
        let usual = [("IgnoredUID", "1337"), ("ProxyEgressPort", "15001")];
        let properties =
            usual.iter().chain(properties).map(|&(name, value)| (name.into(), value.into()));
        Redirect::parse(&ProxyConfiguration {
            kind: "APPMESH".into(),
            properties: properties.collect(),
        })
    }

    #[test]
    fn lists_may_have_spaces_and_ranges_and_a_second_run_adds_no_second_jump() {
        let redirect =
            parse(&[("AppPorts", " 80, 90-91,"), ("ProxyIngressPort", "15000")]).unwrap();
        let rule = |ports| format!("-p tcp --dport {ports} -j REDIRECT --to-ports 15000");
        assert_eq!(redirect.ingress, ["80:80", "90:91"].map(rule));
        let first = redirect.changes(&[]);
        assert_eq!(redirect.changes(&first).len(), first.len() - 2);
    }

    #[test]
    fn only_numbers_and_addresses_reach_a_rule() {
        for (name, value, named) in [
            ("IgnoredUID", "", "IgnoredUID or IgnoredGID"),
            ("IgnoredUID", "envoy", "IgnoredUID"),
            ("IgnoredGID", "1,2", "IgnoredGID"),
            ("ProxyEgressPort", "", "lacks ProxyEgressPort"),
            ("ProxyEgressPort", "0", "ProxyEgressPort"),
            ("AppPorts", "80", "lacks ProxyIngressPort"),
            ("EgressIgnoredPorts", "22\n-F", "EgressIgnoredPorts"),
            ("EgressIgnoredPorts", "9-8", "EgressIgnoredPorts"),
            ("EgressIgnoredIPs", "example.com", "EgressIgnoredIPs"),
        ] {
            let error = parse(&[(name, value)]).err().expect(value).to_string();
            assert!(error.contains(named), "{error}");
        }
    }
}
