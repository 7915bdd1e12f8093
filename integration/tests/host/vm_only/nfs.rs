//! Volumes on the kernel's NFS server. The mount helper is still a stand-in.

use ecsd_lab::sim::REGION;
use ecsd_lab::{Eni, Host, Role, Subnet, Task};
use serde_json::json;

use crate::awsvpc::attach_and_run;
use crate::features::efs::s3_files;
use crate::features::efs::stand_in::{self, FileSystem};
use crate::features::fault_injection::{BLACKHOLE, Faults, blackhole, with_faults};

/// The host's own address in the subnet.
pub const SERVER: &str = "198.18.0.2";

/// Exports `/srv/efs` on this port, and returns the subnet from which tasks reach it.
pub fn serve_nfs(host: &Host, port: u16) -> Subnet {
    let (subnet, own) = (Subnet::new(host), Eni::new(2));
    subnet.plug(&own);
    host.sh(&format!(
        "ip address add {SERVER}/24 dev ens2; ip link set ens2 up
        mkdir -p /var/lib/nfs/v4recovery; touch /var/lib/nfs/etab; echo {SERVER} >/srv/efs/server
        modprobe nfsd; mount -t nfsd nfsd /proc/fs/nfsd
        exportfs -i -o rw,fsid=0,insecure,no_root_squash,no_subtree_check '*:/srv/efs'
        systemd-run --unit=lab-mountd rpc.mountd --foreground --no-nfs-version 3
        rpc.nfsd --no-nfs-version 3 --grace-time 10 --port {port} 2"
    ));
    subnet
}

/// The task's container `app` must have the file system's directory at `/files`, over NFS from `client`.
#[track_caller]
pub fn assert_shares_files(host: &Host, task: &Task, directory: &str, client: &str) {
    host.sh(&format!("echo served >{directory}/page"));
    assert_eq!(host.exec(task, "app", "echo written >/files/note; cat /files/page"), "served");
    assert_eq!(host.sh(&format!("cat {directory}/note")), "written");
    host.exec(task, "app", &format!("grep ' /files nfs4* .*clientaddr={client},' /proc/mounts"));
}

#[track_caller]
pub fn assert_nothing_is_mounted(host: &Host) {
    assert_eq!(host.sh("findmnt --types nfs,nfs4 || true"), "");
}

#[test]
fn efs_is_mounted_from_the_tasks_network_and_without_the_helper_from_the_hosts() {
    let host = stand_in::start(Host::builder());
    let (subnet, eni) = (serve_nfs(&host, 2049), Eni::new(5));
    let files = FileSystem::new(&host);
    let task = files.mounted_by(Task::new("isolated").eni(&eni), json!({}));
    attach_and_run(&host, &subnet, &task, &eni);
    host.kill_agent();
    assert_shares_files(&host, &task, &files.directory, eni.ipv4());
    host.ecs.stop(&task);
    assert_nothing_is_mounted(&host);

    let files = FileSystem::new(&host);
    let name = format!("{}.efs.{REGION}.amazonaws.com", files.id);
    host.sh(&format!(
        "rm {} /usr/local/bin/umount; echo {SERVER} {name} >>/etc/hosts",
        stand_in::HELPER
    ));
    let root = json!({"rootDirectory": format!("/{}", files.id)});
    let task = files.mounted_by(Task::new("plain"), root);
    host.ecs.run(&task);
    assert_shares_files(&host, &task, &files.directory, SERVER);
    host.ecs.stop(&task);
    assert_nothing_is_mounted(&host);
}

#[test]
fn s3_files_is_mounted_from_the_tasks_network() {
    let host = s3_files::start(Host::builder());
    let (subnet, eni) = (serve_nfs(&host, 2049), Eni::new(5));
    let files = FileSystem::new(&host);
    let task = with_faults(Task::new("isolated").eni(&eni));
    let task = s3_files::mounting(task, &Role::new("app"), &[("volumeId", &files.id)]);
    attach_and_run(&host, &subnet, &task, &eni);
    host.kill_agent();
    assert_shares_files(&host, &task, &files.directory, eni.ipv4());

    // The fault is removed first, so the unmount does not wait for the server.
    Faults::of(&host, &task).expect(BLACKHOLE, "start", &blackhole("egress", 2049, &[]), "running");
    host.ecs.stop(&task);
    assert_nothing_is_mounted(&host);
    assert_eq!(host.sh("journalctl -u ecs -o cat | grep 'lazy unmount' || true"), "");
}
