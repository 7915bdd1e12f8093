//! Elastic network interfaces: an awsvpc task's own ENI, and the trunk.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// ECS gives no IPv6 prefix for a dual-stack interface.
const DUAL_STACK_PREFIX: u8 = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mac(pub [u8; 6]);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a MAC address")]
pub struct InvalidMac(String);

impl FromStr for Mac {
    type Err = InvalidMac;

    fn from_str(text: &str) -> Result<Self, InvalidMac> {
        let byte = |pair: &str| {
            let is_hex = pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(pair, 16).ok().filter(|_| is_hex)
        };
        let bytes: Option<Vec<_>> = text.trim().split([':', '-']).map(byte).collect();
        // The loopback device has the address of all zeros.
        let bytes = bytes.and_then(|bytes| bytes.try_into().ok()).filter(|&bytes| bytes != [0; 6]);
        bytes
            .map(Self)
            .ok_or_else(|| InvalidMac(crate::domain::util::truncate(text, 100).to_owned()))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Eni {
    pub ec2_id: String,
    pub mac: Mac,
    /// The primary address comes first.
    pub ipv4: Vec<Ipv4Addr>,
    pub ipv6: Vec<Ipv6Addr>,
    /// Includes the subnet's prefix. IPv6 only if the interface has no IPv4 address; a dual-stack
    /// interface finds its IPv6 router through router advertisements.
    pub gateway: IpNet,
    pub hostname: Option<String>,
    pub name_servers: Vec<String>,
    pub search_domains: Vec<String>,
    pub branch: Option<Branch>,
}

/// A branch ENI: a VLAN on the instance's trunk rather than a separate device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Branch {
    pub trunk: Mac,
    pub vlan_id: u16,
}

impl Eni {
    pub fn is_ipv6_only(&self) -> bool {
        self.ipv4.is_empty()
    }

    /// The interface's addresses, each with its subnet's prefix.
    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        let ipv4 = self.ipv4.iter().copied().map(IpAddr::V4);
        ipv4.chain(self.ipv6.iter().copied().map(IpAddr::V6)).filter_map(|address| {
            let is_gateways_family = address.is_ipv4() == self.gateway.addr().is_ipv4();
            let prefix =
                if is_gateways_family { self.gateway.prefix_len() } else { DUAL_STACK_PREFIX };
            IpNet::new(address, prefix).ok()
        })
    }
}
