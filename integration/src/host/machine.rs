//! A host's disk and its boot and shutdown: a directory, and systemd as PID 1 of a set of namespaces.

use std::env;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Command, Stdio};
use std::sync::Mutex;

use super::handle::HostHandle;
use super::network::Network;
use super::rootfs;
use crate::wait;

const SCRIPT: &str = "machine.sh";

pub struct Machine {
    dir: PathBuf,
    /// The command that installs another agent than ours.
    installer: Option<String>,
    power: Option<Power>,
    /// Closed only once the host is dead, so that its device nodes never refer to another host's device.
    devices: Mutex<Vec<File>>,
    /// Tells other test processes that this directory has a living owner.
    _lock: File,
}

struct Power {
    script: Child,
    /// `/proc/PID` of the host's init. Unlike the PID, this can never be reused for another process.
    init: Option<File>,
}

impl Machine {
    pub fn create(installer: Option<String>) -> Machine {
        let hosts = rootfs::lab_dir().join("hosts");
        fs::create_dir_all(&hosts).expect("create the directory of hosts");
        let _sweeping = rootfs::lock(&hosts);
        destroy_abandoned(&hosts);

        let dir = hosts.join(&uuid::Uuid::new_v4().simple().to_string()[..12]);
        fs::create_dir_all(dir.join("files")).expect("create the host's directory");
        fs::write(dir.join(SCRIPT), include_str!("machine.sh")).expect("write the host's script");
        Machine {
            _lock: rootfs::lock(&dir),
            dir,
            installer,
            power: None,
            devices: Mutex::default(),
        }
    }

    /// Lays a file over the root file system at first boot. A script is made executable.
    pub fn add_file(&self, path: &str, text: &str) {
        let staged = self.stage(path);
        let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
        fs::write(&staged, text).expect("stage a file");
        fs::set_permissions(staged, fs::Permissions::from_mode(mode)).expect("set a file's mode");
    }

    /// Runs a script in the root file system before first boot, once the files are in place.
    pub fn bake(&self, script: &str) {
        fs::write(self.dir.join("bake"), script).expect("write the script that bakes the image");
    }

    /// Lays a directory beneath the root file system, to supply the files that this lacks.
    pub fn add_layer(&self, layer: &Path) {
        symlink(layer, self.dir.join(format!("layer-{}", uuid::Uuid::new_v4())))
            .expect("add a layer");
    }

    pub fn mask_unit(&self, unit: &str) {
        symlink("/dev/null", self.stage(&format!("/etc/systemd/system/{unit}")))
            .expect("mask a unit");
    }

    /// An unused path that is removed with the host.
    pub fn new_file_name(&self) -> PathBuf {
        self.dir.join(uuid::Uuid::new_v4().to_string())
    }

    pub fn hold(&self, device: File) {
        self.devices.lock().expect("no holder has panicked").push(device);
    }

    fn stage(&self, path: &str) -> PathBuf {
        let staged = self.dir.join("files").join(path.trim_start_matches('/'));
        fs::create_dir_all(staged.parent().expect("a file has a parent"))
            .expect("stage a directory");
        staged
    }

    /// Returns once systemd takes commands, which is long before it has started everything.
    pub fn boot(&mut self, network: &Network) {
        let console = self.dir.join("console");
        let mut command = script(&self.dir, "run");
        command
            .env("ROOTFS", rootfs::get())
            .envs(agent_files())
            .envs(self.installer.iter().map(|command| ("ECSD_LAB_INSTALL", command)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&console).expect("create the console file"));
        let mut script = network.enter(|| command.spawn()).expect("run bash");

        let mut pid = String::new();
        let stdout = script.stdout.take().expect("stdout is piped");
        let power = self.power.insert(Power { script, init: None });
        BufReader::new(stdout).read_line(&mut pid).expect("read the PID of the host's init");
        assert!(
            !pid.is_empty(),
            "the host did not boot:\n{}",
            fs::read_to_string(console).unwrap_or_default()
        );
        power.init =
            Some(File::open(format!("/proc/{}", pid.trim())).expect("find the host's init"));

        let socket = self.init().join("root/run/systemd/private");
        wait::until("the host's systemd to start", || socket.exists());
    }

    /// Ends every process of the host at once, and keeps its disk.
    pub fn cut_power(&mut self) {
        let mut script = self.power.take().expect("the host is on").script;
        writeln!(script.stdin.as_ref().expect("stdin is piped")).expect("cut the power");
        assert!(script.wait().expect("wait for the host to die").success(), "the host did not die");
    }

    /// Waits for a host that is shutting down to end, and keeps its disk.
    pub fn await_halt(&mut self) {
        let handle = self.handle();
        wait::until("the host to power off", || !handle.is_running());
        self.cut_power();
    }

    /// The thread id, as seen from outside the host, of a thread in the host.
    pub fn outer_thread_id(&self, pid: &str, thread_name: &str) -> Option<i32> {
        let namespace = fs::read_link(self.init().join("ns/pid")).ok()?;
        let process =
            fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path()).find(|dir| {
                let status = fs::read_to_string(dir.join("status")).unwrap_or_default();
                let ids =
                    status.lines().find(|line| line.starts_with("NSpid:")).unwrap_or_default();
                ids.split_whitespace().last() == Some(pid)
                    && fs::read_link(dir.join("ns/pid")).is_ok_and(|link| link == namespace)
            })?;
        let thread = fs::read_dir(process.join("task")).ok()?.flatten().find(|thread| {
            fs::read_to_string(thread.path().join("comm"))
                .is_ok_and(|name| name.trim() == thread_name)
        })?;
        thread.file_name().to_str()?.parse().ok()
    }

    pub fn is_on(&self) -> bool {
        self.power.as_ref().is_some_and(|power| power.init.is_some())
    }

    /// A command that runs `script` as root in the host, and ends it if it hangs.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.handle().command();
        command
            .args(["timeout", "--verbose", &wait::timeout().as_secs().to_string()])
            .args(["bash", "-euo", "pipefail", "-c", script])
            .stdin(Stdio::null())
            .process_group(0);
        command
    }

    pub fn handle(&self) -> HostHandle {
        HostHandle(self.init())
    }

    pub fn root(&self) -> PathBuf {
        self.init().join("root")
    }

    fn init(&self) -> PathBuf {
        let init =
            self.power.as_ref().and_then(|power| power.init.as_ref()).expect("the host is on");
        format!("/proc/{}/fd/{}", process::id(), init.as_raw_fd()).into()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        // `wait` first closes the script's standard input, which tells it to destroy the host.
        let ended = match self.power.take() {
            Some(mut power) => power.script.wait(),
            None => script(&self.dir, "destroy").status(),
        };
        if !ended.is_ok_and(|status| status.success()) {
            eprintln!("{} is left behind; the next run will remove it", self.dir.display());
        }
    }
}

/// The script has a process group of its own, so that it outlives Ctrl-C and can clean up.
fn script(dir: &Path, verb: &str) -> Command {
    let mut command = Command::new("bash");
    command.arg(dir.join(SCRIPT)).arg(verb).process_group(0);
    command
}

/// Removes what is left when a test and its script die together, as in a crash of the machine.
fn destroy_abandoned(hosts: &Path) {
    for entry in fs::read_dir(hosts).expect("list the hosts").flatten() {
        let dir = entry.path();
        if File::open(&dir).is_ok_and(|lock| lock.try_lock().is_ok()) {
            // Its own script may be removing it at this moment, so a failure here means nothing.
            let _ = script(&dir, "destroy").stderr(Stdio::null()).status();
        }
    }
}

/// Where the script finds the agent to install, unless `ECSD_LAB_INSTALL` installs another.
pub fn agent_files() -> Vec<(&'static str, PathBuf)> {
    if env::var_os("ECSD_LAB_INSTALL").is_some() {
        return Vec::new();
    }
    let binary = env::var_os("ECSD_BINARY")
        .expect("ECSD_BINARY must name the agent to test; scripts/test sets it");
    let units = env::var_os("ECSD_UNITS")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../units").into());
    [("ECSD_BINARY", binary), ("ECSD_UNITS", units)]
        .map(|(name, path)| {
            (
                name,
                fs::canonicalize(&path).unwrap_or_else(|error| panic!("{name}={path:?}: {error}")),
            )
        })
        .into()
}
