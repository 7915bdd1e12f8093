//! What a task's Service Connect proxy listens on, and which traffic is redirected to it.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceConnect {
    /// The index of the proxy among the task's containers.
    pub proxy: usize,
    pub ingress: Vec<Ingress>,
    pub egress: Option<Egress>,
    /// Service names, with addresses inside [`Egress::virtual_networks`].
    pub hosts: Vec<(String, IpAddr)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listener {
    pub name: String,
    pub port: u16,
    /// ECS gave no port, so the agent chose one and must pass it to the proxy.
    pub is_chosen_by_agent: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ingress {
    pub listener: Listener,
    /// In awsvpc mode, the application's port whose traffic goes to the listener instead.
    pub intercept_port: Option<u16>,
    /// In bridge mode. Without one, the listener is published on a dynamic port.
    pub host_port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Egress {
    pub listener: Listener,
    pub virtual_networks: Vec<IpNet>,
}

impl ServiceConnect {
    /// The value of the proxy's `APPNET_LISTENER_PORT_MAPPING`.
    pub fn chosen_ports_json(&self) -> String {
        let chosen = self.listeners().filter(|it| it.is_chosen_by_agent);
        serde_json::Value::from_iter(chosen.map(|it| (&it.name, it.port))).to_string()
    }

    pub fn listeners(&self) -> impl Iterator<Item = &Listener> {
        let ingress = self.ingress.iter().map(|ingress| &ingress.listener);
        ingress.chain(self.egress.iter().map(|egress| &egress.listener))
    }
}
