//! A host that is set up for benchmarks, and the tasks that run on it.

use std::thread;
use std::time::Duration;

use ecsd_lab::host::{Builder, Network};
use ecsd_lab::{Container, Host, Role, Task, wait};

use crate::Options;
use crate::stand_in::{self, StandIn};
use crate::usage::{Agent, Cgroup};

/// Unlike the tests' idle container, this one never wakes up to poll.
pub const SLEEP: &str = "trap 'exit 0' TERM; sleep 1000000 & wait";

/// The host's root file system ignores fsync, which would make saving look free. Docker's directory honours
/// it.
const START_ON_A_REAL_DISK: &str = "
    mkdir -p /var/lib/docker/ecs-data /var/lib/ecs/data
    mount --bind /var/lib/docker/ecs-data /var/lib/ecs/data
    systemctl enable --now ecs";

pub const QUICK_CLEANUP: &str = "ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION=1s";

const PREPARE_UNIT: &str = "[Unit]
Before=docker.service ecs.service
[Service]
Type=oneshot
ExecStart=/usr/local/bin/lab-prepare
[Install]
WantedBy=multi-user.target
";

/// systemd makes directories for cgroup v1 controllers that a test host lacks, and upstream trips over them.
const PREPARE_SCRIPT: &str = r#"#!/bin/bash
[[ $(stat -f -c %T /sys/fs/cgroup) == tmpfs ]] || exit 0
mount -o remount,rw /sys/fs/cgroup
for dir in /sys/fs/cgroup/*; do [[ -L $dir ]] || mountpoint -q "$dir" || rmdir "$dir"; done
find /sys/fs/cgroup -maxdepth 1 -xtype l -delete
mount -o remount,ro /sys/fs/cgroup
"#;

/// Upstream does not start without the instance's primary interface. Its gateway forwards nothing.
fn add_primary_interface(host: &Host) -> Network {
    let gateway = host.network.add_neighbour("10.0.0.10", "10.0.0.1");
    host.network.ip(&format!("link set eth0 address {}", ecsd_lab::sim::PRIMARY_MAC));
    host.network.ip("route add 169.254.170.2/32 via 10.0.0.1 metric 9999");
    gateway
}

pub struct BenchHost {
    // Dropped first: the host cannot end until the stand-in has reaped its processes.
    stand_in: Option<StandIn>,
    pub host: Host,
    _gateway: Network,
}

impl BenchHost {
    /// Sets what a host needs for tasks with roles, and nothing else that is not a default.
    pub fn default_builder(options: &Options) -> Builder {
        let builder = Host::builder()
            .config(
                "ECS_CLUSTER=lab
ECS_ENABLE_TASK_IAM_ROLE=true
AWS_ENDPOINT_URL=https://127.0.0.1
",
            )
            .unit("lab-prepare.service", PREPARE_UNIT)
            .file("/usr/local/bin/lab-prepare", PREPARE_SCRIPT)
            // A real host has this many root certificates to load.
            .bake("cat /usr/share/ca-certificates/mozilla/* >>/etc/ssl/certs/ca-certificates.crt");
        options.installer.iter().fold(builder, |builder, command| builder.installer(command))
    }

    /// For the test image, which is in no registry, and for runs that leave no containers to later ones.
    pub fn builder(options: &Options) -> Builder {
        BenchHost::default_builder(options)
            .setting("ECS_IMAGE_PULL_BEHAVIOR=prefer-cached")
            .setting(QUICK_CLEANUP)
    }

    /// Boots with the agent disabled.
    pub fn boot(builder: Builder) -> BenchHost {
        let host = builder.bake("systemctl disable ecs").boot();
        let gateway = add_primary_interface(&host);
        host.make_image(ecsd_lab::sim::TEST_IMAGE, "local");
        BenchHost { stand_in: None, _gateway: gateway, host }
    }

    pub fn start(builder: Builder) -> BenchHost {
        BenchHost::boot(builder).start_agent()
    }

    /// Each container runs for `lifetime` or, if that is `None`, until it is stopped.
    pub fn with_stand_in(builder: Builder, lifetime: Option<Duration>) -> BenchHost {
        let mut bench =
            BenchHost::boot(builder.setting(&format!("DOCKER_HOST=unix://{}", stand_in::SOCKET)));
        bench.stand_in = Some(StandIn::start(&bench.host, lifetime));
        bench.start_agent()
    }

    fn start_agent(self) -> BenchHost {
        self.host.sh(START_ON_A_REAL_DISK);
        self.stand_in.iter().for_each(StandIn::await_listener);
        self.host.ecs.await_connections(1);
        self.print_shell_command();
        self.settle();
        self
    }

    pub fn stand_in(&self) -> &StandIn {
        self.stand_in.as_ref().expect("this host has a stand-in for Docker")
    }

    pub fn agent(&self) -> Agent {
        Agent::find(&self.host)
    }

    pub fn print_shell_command(&self) {
        let init = &Cgroup::named(&self.host, "init.scope").pids()[0];
        let agent = self.agent().pids().join(",");
        eprintln!("    the agent has PID {agent}; for a shell in its host: nsenter -a -t {init}");
    }

    /// Waits for the work caused by the last step to finish. Some agents are never idle, so the wait is
    /// bounded.
    pub fn settle(&self) {
        const SAMPLE_INTERVAL: Duration = Duration::from_millis(150);
        const QUIET_MILLISECONDS: f64 = 5.0;
        let everything = Cgroup::named(&self.host, "");
        for _ in 0..20 {
            let before = everything.cpu_milliseconds();
            thread::sleep(SAMPLE_INTERVAL);
            if everything.cpu_milliseconds() - before < QUIET_MILLISECONDS {
                break;
            }
        }
    }

    /// Tasks of one sleeping container, in bridge mode, each with a role.
    pub fn tasks(&self, count: usize) -> Vec<Task> {
        // Hundreds must fit in the machine's memory, and the stand-in's containers need none.
        let memory = if self.stand_in.is_some() { 4 } else { 32 };
        let container = || Container::new("app", SLEEP).set("memory", memory);
        (0..count)
            .map(|_| Task::new("bench").role(&Role::new("bench")).container(container()))
            .collect()
    }

    /// Sends tasks in one payload.
    pub fn send(&self, tasks: &[Task]) {
        self.host.ecs.send_all(&tasks.iter().collect::<Vec<_>>());
    }

    /// Stops the tasks in one payload, and waits until the agent has removed their containers.
    pub fn remove(&self, tasks: &[Task]) {
        let stop = |task: &Task| task.clone().set("desiredStatus", "STOPPED");
        self.send(&Vec::from_iter(tasks.iter().map(stop)));
        tasks.iter().for_each(|task| drop(self.host.ecs.await_stopped(task)));
        for task in tasks {
            wait::until("the agent to clean up", || self.host.containers(task).is_empty());
        }
    }

    /// Runs the tasks and returns the ids of their containers.
    pub fn run(&self, tasks: &[Task]) -> Vec<String> {
        self.send(tasks);
        let id = |task| self.host.ecs.await_running(task)["app"].runtime_id.clone();
        tasks.iter().map(|task| id(task).expect("a running container has an id")).collect()
    }
}
