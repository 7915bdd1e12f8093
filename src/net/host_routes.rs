//! The host's own routes, as `/proc` shows them.

use std::fs;
use std::net::Ipv4Addr;

pub fn has_ipv4_default() -> bool {
    has_ipv4(Ipv4Addr::UNSPECIFIED, Ipv4Addr::UNSPECIFIED)
}

/// Whether there is a route to this address alone.
pub fn has_own(address: Ipv4Addr) -> bool {
    has_ipv4(address, Ipv4Addr::BROADCAST)
}

/// Whether the address is in a subnet that is reached through this link.
pub fn is_behind(link: &str, address: Ipv4Addr) -> bool {
    any_ipv4(|via, destination, mask| via == link && address & mask == destination)
}

pub fn is_ipv6_only() -> bool {
    // The kernel keeps a default route of its own on the loopback, which refuses everything.
    let is_default = |row: &[&str]| matches!(row, [_, "00", .., link] if *link != "lo");
    !has_ipv4_default() && any_row("/proc/net/ipv6_route", is_default)
}

fn has_ipv4(destination: Ipv4Addr, mask: Ipv4Addr) -> bool {
    any_ipv4(|_, its_destination, its_mask| (its_destination, its_mask) == (destination, mask))
}

/// By link, destination and mask. procfs would fail over one row with a metric that reads as negative.
fn any_ipv4(matches: impl Fn(&str, Ipv4Addr, Ipv4Addr) -> bool) -> bool {
    let address = |hex: &str| Some(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes().into());
    any_row("/proc/net/route", |row| {
        let &[link, destination, _, _, _, _, _, mask, ..] = row else { return false };
        address(destination).zip(address(mask)).is_some_and(|(to, mask)| matches(link, to, mask))
    })
}

fn any_row(table: &str, matches: impl Fn(&[&str]) -> bool) -> bool {
    let text = fs::read_to_string(table).unwrap_or_default();
    text.lines().any(|line| matches(&line.split_whitespace().collect::<Vec<_>>()))
}
