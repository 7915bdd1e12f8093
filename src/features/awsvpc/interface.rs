//! Moves a task's ENI into its namespace as `eth0`, and back out.

use std::net::IpAddr;
use std::time::Duration;

use rustix::io::Errno;

use crate::domain::config::{IMDS_IPV4, IMDS_IPV6};
use crate::domain::task::{Branch, Eni, Mac};
use crate::platform::net::{self, Link, NetError, Netlink, NewLink, Target};

const NAME: &str = "eth0";
/// A temporary name: the kernel also checks a new link's name against the host, which may have an `eth0`.
const NEW_BRANCH: &str = "ecs-branch";
const LINK_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Debug, thiserror::Error)]
pub enum InterfaceError {
    #[error("the network interface {0} did not appear on this instance within {LINK_TIMEOUT:?}")]
    Absent(Mac),
    #[error(transparent)]
    Net(#[from] NetError),
}

pub async fn attach(host: &Netlink, task: &Netlink, eni: &Eni) -> Result<(), InterfaceError> {
    if task.link_with(eni.mac).await?.is_none() {
        match eni.branch {
            Some(branch) => {
                add_branch(host, branch, NewLink { name: NEW_BRANCH, mac: eni.mac, inside: task })
                    .await?
            }
            None => host.move_link(&wait_for_link(eni.mac).await?, task).await?,
        }
    }
    let link = task.link_with(eni.mac).await?.ok_or(InterfaceError::Absent(eni.mac))?;
    if link.name != NAME {
        task.rename(&link, NAME).await?;
    }
    task.bring_up(&link).await?;
    for address in eni.addresses() {
        task.add_address(&link, address).await?;
    }
    let gateway = eni.gateway.addr();
    Ok(task.add_route(net::everywhere(gateway), Target::Gateway(gateway, &link)).await?)
}

pub async fn block_instance_metadata(task: &Netlink) -> Result<(), NetError> {
    for address in [IpAddr::from(IMDS_IPV4), IMDS_IPV6.into()] {
        match task.add_route(address.into(), Target::Blackhole).await {
            // A kernel without IPv6 cannot reach that address anyway.
            Err(error) if address.is_ipv6() && error.is(Errno::OPNOTSUPP) => {}
            added => added?,
        }
    }
    Ok(())
}

/// The kernel would also do this when the namespace is destroyed, but later, and would choose the name.
pub async fn detach(host: &Netlink, task: &Netlink, eni: &Eni) -> Result<(), NetError> {
    let Some(link) = task.link_with(eni.mac).await? else { return Ok(()) };
    if eni.branch.is_some() {
        return task.delete_link(&link).await;
    }
    task.rename(&link, &format!("ecs{}", eni.mac.to_string().replace(':', ""))).await?;
    task.move_link(&link, host).await
}

async fn wait_for_link(mac: Mac) -> Result<Link, InterfaceError> {
    let link = tokio::time::timeout(LINK_TIMEOUT, net::until_link(mac)).await;
    Ok(link.map_err(|_| InterfaceError::Absent(mac))??)
}

async fn add_branch(
    host: &Netlink,
    branch: Branch,
    new: NewLink<'_>,
) -> Result<(), InterfaceError> {
    let trunk = wait_for_link(branch.trunk).await?;
    host.bring_up(&trunk).await?;
    let deadline = tokio::time::Instant::now() + LINK_TIMEOUT;
    loop {
        match host.add_vlan(&trunk, branch.vlan_id, new).await {
            // ECS reuses a VLAN id at once, and the kernel may still be deleting the previous link.
            Err(error) if error.is(Errno::EXIST) && tokio::time::Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(250)).await
            }
            added => return Ok(added?),
        }
    }
}
