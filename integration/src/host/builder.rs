//! The configuration of a host before it boots.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::machine::Machine;
use super::network::Network;
use super::{Host, aws_cli, rootfs};
use crate::sim::{self, Listeners, Scheme, Simulator};
use crate::vm;

const IMDS_PORT: u16 = 8169;
/// HTTPS is on its usual port, as upstream would put any other in the TLS server name.
const HTTPS_PORT: u16 = 443;
const HTTP_PORT: u16 = 8100;
pub const PROXY_ADDRESS: &str = "127.0.0.1:3128";

/// The test image exists only in the host's Docker, so by default the agent must not pull it.
const DEFAULT_CONFIG: &str = "ECS_CLUSTER=lab\nECS_IMAGE_PULL_BEHAVIOR=prefer-cached\n";

const MASKED_UNITS: [&str; 12] = [
    // These would change the kernel, which the host shares with the machine outside.
    "modprobe@.service",
    "systemd-binfmt.service",
    "systemd-modules-load.service",
    "systemd-pstore.service",
    "systemd-sysctl.service",
    "systemd-udev-trigger.service",
    "systemd-udevd.service",
    // These have nothing to do in a test host.
    "console-getty.service",
    "e2scrub_reap.service",
    "getty.target",
    "timers.target",
    // Tests that want a registry start their own.
    "docker-registry.service",
];

const CLOUD_CONFIG: &str = "\
datasource_list: [NoCloud, None]
network: {config: disabled}
cloud_init_modules: [bootcmd, write-files]
cloud_config_modules: [runcmd]
cloud_final_modules: [scripts-user]
";

#[must_use]
pub struct Builder {
    config: String,
    files: Vec<(String, String)>,
    bake_script: String,
    user_data: Option<String>,
    scheme: Scheme,
    simulator_name: &'static str,
    /// AWS hostnames, each with its loopback address.
    aws_names: BTreeMap<String, IpAddr>,
    has_own_disk: bool,
    installer: Option<String>,
    has_aws_cli: bool,
    /// Debian packages to unpack, separated by commas.
    packages: Option<&'static str>,
    preparations: Vec<Box<Preparation>>,
}

type Preparation = dyn FnOnce(&Simulator);

impl Builder {
    pub(super) fn new() -> Builder {
        Builder {
            config: DEFAULT_CONFIG.into(),
            files: Vec::new(),
            bake_script: String::new(),
            user_data: None,
            scheme: Scheme::Https,
            simulator_name: "127.0.0.1",
            aws_names: BTreeMap::new(),
            has_own_disk: false,
            installer: None,
            has_aws_cli: false,
            packages: None,
            preparations: Vec::new(),
        }
    }

    /// Replaces the text of `/etc/ecs/ecs.config`. The simulator's endpoints are appended to it.
    pub fn config(mut self, text: &str) -> Builder {
        self.config = text.into();
        self
    }

    /// Adds a line to `/etc/ecs/ecs.config`.
    pub fn setting(mut self, line: &str) -> Builder {
        self.config += &format!("{line}\n");
        self
    }

    pub fn file(mut self, path: &str, text: &str) -> Builder {
        self.files.push((path.into(), text.into()));
        self
    }

    /// Runs a script in the image before it first boots. `systemctl` can enable, disable and mask.
    pub fn bake(mut self, script: &str) -> Builder {
        self.bake_script += &format!("{script}\n");
        self
    }

    /// Installs a unit and, if it has an `[Install]` section, enables it.
    pub fn unit(self, name: &str, text: &str) -> Builder {
        let installed = self.file(&format!("/etc/systemd/system/{name}"), text);
        if text.contains("[Install]") {
            installed.bake(&format!("systemctl enable {name}"))
        } else {
            installed
        }
    }

    /// Gives user data to cloud-init and to IMDS. Without any, cloud-init is off, for a faster boot.
    pub fn user_data(mut self, text: &str) -> Builder {
        self.user_data = Some(text.into());
        self
    }

    /// Serves the ECS API and ACS without TLS.
    pub fn plain_http(mut self) -> Builder {
        self.scheme = Scheme::Http;
        self
    }

    /// Makes the config file reach the simulator as [`sim::DNS_NAME`], another name for loopback.
    pub fn endpoints_by_name(mut self) -> Builder {
        self.simulator_name = sim::DNS_NAME;
        self
    }

    /// Lets the agent choose its own endpoints, except for IMDS, and maps this name to the simulator in the
    /// host's `/etc/hosts`. No other AWS hostname resolves.
    pub fn aws_name(mut self, name: &str, loopback: IpAddr) -> Builder {
        assert!(loopback.is_loopback());
        self.aws_names.insert(name.into(), loopback);
        self
    }

    /// Configures the simulator's proxy for everything but IMDS.
    pub fn proxy(self) -> Builder {
        // Clients commonly bypass their proxy for a loopback address, but not for a name.
        self.endpoints_by_name().setting(&format!("HTTPS_PROXY=http://{PROXY_ADDRESS}"))
    }

    /// Declares that Docker is on a disk of the test's own, so that the agent may act on its usage.
    pub fn own_disk(mut self) -> Builder {
        self.has_own_disk = true;
        self
    }

    /// Like `ECSD_LAB_INSTALL`, for this host alone.
    pub fn installer(mut self, command: &str) -> Builder {
        self.installer = Some(command.into());
        self
    }

    /// Installs the AWS CLI. As `aws`, it calls the simulator with the operator's keys.
    pub fn aws_cli(mut self) -> Builder {
        self.has_aws_cli = true;
        self
    }

    /// Adds the files of these Debian packages, separated by commas. Their services are not enabled.
    pub fn packages(mut self, names: &'static str) -> Builder {
        self.packages = Some(names);
        self
    }

    /// Configures the simulator before the agent can reach it.
    pub fn before_boot(mut self, prepare: impl FnOnce(&Simulator) + 'static) -> Builder {
        self.preparations.push(Box::new(prepare));
        self
    }

    /// Boots the host, and waits until it can take tasks.
    pub fn start(self) -> Host {
        let host = self.boot();
        host.await_ready();
        host
    }

    /// Boots the host, and waits only for systemd.
    pub fn boot(mut self) -> Host {
        vm::assert_test_may_run_here();
        rootfs::get();
        let network = Network::create();
        let ecs_port = if self.scheme == Scheme::Https { HTTPS_PORT } else { HTTP_PORT };
        // One socket can serve both loopback addresses only by binding the wildcard address.
        let ecs_address =
            if self.aws_names.values().any(IpAddr::is_ipv6) { "[::]" } else { "127.0.0.1" };
        let listeners = Listeners {
            imds: network.listen(&format!("127.0.0.1:{IMDS_PORT}")),
            ecs: network.listen(&format!("{ecs_address}:{ecs_port}")),
            proxy: network.listen(PROXY_ADDRESS),
        };
        let ecs =
            Simulator::start_as(self.aws_names.keys().cloned().collect(), listeners, self.scheme);
        ecs.set_user_data(self.user_data.as_deref());
        for prepare in self.preparations.drain(..) {
            prepare(&ecs);
        }

        let mut machine = Machine::create(self.installer.take());
        add_system_files(&machine, &ecs);
        machine.add_file("/etc/hosts", &self.hosts_file());
        self.add_cloud_init(&machine);
        if let Some(names) = self.packages {
            machine.add_layer(&rootfs::packages(names));
        }
        if self.has_aws_cli {
            machine.add_layer(&aws_cli::layer());
            aws_cli::configure(&machine, &self.ecs_url("127.0.0.1"));
        }
        let endpoints = self.endpoints(self.simulator_name).join("\n");
        machine.add_file("/etc/ecs/ecs.config", &format!("{}\n{endpoints}\n", self.config));
        // Whatever a test does to the config file, the agent's endpoints stay on loopback.
        let mut guard = self.endpoints("127.0.0.1");
        if self.aws_names.is_empty() {
            guard.push(format!("AWS_ENDPOINT_URL={}", self.ecs_url("127.0.0.1")));
        }
        // The machine's disk usage must not trigger the agent's cleanup, and so change a test's result.
        if !self.has_own_disk {
            guard.push("ECSD_DISK_CLEANUP_PERCENT=100".into());
        }
        machine.add_file(
            "/etc/systemd/system/ecs.service.d/lab.conf",
            &format!("[Service]\nEnvironment={}\n", guard.join(" ")),
        );
        for (path, text) in &self.files {
            machine.add_file(path, text);
        }
        machine.bake(&self.bake_script);
        machine.boot(&network);
        Host { machine, ecs, network, endpoints }
    }

    fn endpoints(&self, name: &str) -> Vec<String> {
        let mut lines =
            vec![format!("AWS_EC2_METADATA_SERVICE_ENDPOINT=http://{name}:{IMDS_PORT}")];
        if self.aws_names.is_empty() {
            lines.push(format!("ECS_BACKEND_HOST={}", self.ecs_url(name)));
        }
        lines
    }

    fn hosts_file(&self) -> String {
        let own = format!("127.0.0.1 localhost lab {}\n", sim::DNS_NAME);
        self.aws_names
            .iter()
            .fold(own, |file, (name, address)| file + &format!("{address} {name}\n"))
    }

    fn ecs_url(&self, name: &str) -> String {
        match self.scheme {
            Scheme::Https => format!("https://{name}"),
            Scheme::Http => format!("http://{name}:{HTTP_PORT}"),
        }
    }

    fn add_cloud_init(&self, machine: &Machine) {
        // Needed even if cloud-init is off: with its defaults, it would try the real metadata address.
        machine.add_file("/etc/cloud/cloud.cfg.d/90-lab.cfg", CLOUD_CONFIG);
        machine.add_file("/etc/cloud/ds-identify.cfg", "policy: enabled\n");
        let Some(user_data) = &self.user_data else {
            return machine.add_file("/etc/cloud/cloud-init.disabled", "");
        };
        machine.add_file(
            "/var/lib/cloud/seed/nocloud/meta-data",
            &format!("instance-id: {}\n", sim::INSTANCE_ID),
        );
        machine.add_file("/var/lib/cloud/seed/nocloud/user-data", user_data);
    }
}

fn add_system_files(machine: &Machine, ecs: &Simulator) {
    machine.add_file("/etc/hostname", "lab\n");
    machine.add_file("/etc/resolv.conf", "nameserver 127.0.0.1\n");
    machine.add_file("/etc/ssl/certs/ca-certificates.crt", ecs.root_certificate());
    machine.add_file(
        "/etc/systemd/journald.conf.d/lab.conf",
        "[Journal]\nRateLimitBurst=0\nReadKMsg=no\n",
    );
    for unit in MASKED_UNITS {
        machine.mask_unit(unit);
    }
}
