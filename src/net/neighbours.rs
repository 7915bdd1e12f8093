//! Telling the kernel where an address is, so that it takes nobody's word for it. Each call may be repeated.

use std::net::Ipv4Addr;

use futures_util::TryStreamExt;
use rtnetlink::LinkBridgePort;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use rustix::io::Errno;

use super::netlink::{request, unless};
use super::{Link, NetError, Netlink};
use crate::task::Mac;

impl Netlink {
    /// The port of a bridge then gets only broadcasts and the frames for `mac`, whatever it sends.
    /// It also exchanges none with another confined port, which kernels before 4.18 silently ignore.
    pub async fn confine_port(&self, port: &Link, mac: Mac) -> Result<(), NetError> {
        let action = || format!("confine {}", port.name);
        let flags = LinkBridgePort::new(port.index).learning(false).flood(false).isolated(true);
        request(action(), self.handle.link().set_port(flags.build()).execute()).await?;
        // This is `bridge fdb replace MAC dev PORT master static`.
        let entry = self.handle.neighbours().add_bridge(port.index, &mac.0);
        let entry = entry.flags(NeighbourFlags::Controller).state(NeighbourState::Noarp);
        request(action(), entry.replace().execute()).await
    }

    pub async fn pin_neighbour(
        &self,
        link: &Link,
        address: Ipv4Addr,
        mac: Mac,
    ) -> Result<(), NetError> {
        let pin = self.handle.neighbours().add(link.index, address.into());
        let pin = pin.link_layer_address(&mac.0).replace();
        request(format!("pin {address} on {}", link.name), pin.execute()).await
    }

    pub async fn pinned_neighbours(&self, link: &Link) -> Result<Vec<Ipv4Addr>, NetError> {
        let all = self.handle.neighbours().get().set_address_family(AddressFamily::Inet);
        let all = all.execute().try_collect();
        let all: Vec<NeighbourMessage> = request("list the neighbours".into(), all).await?;
        let pinned = all.into_iter().filter(|NeighbourMessage { header, .. }| {
            header.ifindex == link.index && header.state == NeighbourState::Permanent
        });
        let address = |attribute| match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(address)) => Some(address),
            _ => None,
        };
        Ok(pinned.flat_map(|neighbour| neighbour.attributes).filter_map(address).collect())
    }

    pub async fn unpin_neighbour(&self, link: &Link, address: Ipv4Addr) -> Result<(), NetError> {
        let neighbours = self.handle.neighbours();
        let pin = neighbours.add(link.index, address.into()).message_mut().clone();
        let action = format!("unpin {address} on {}", link.name);
        unless(Errno::NOENT, request(action, neighbours.del(pin).execute()).await)
    }
}
