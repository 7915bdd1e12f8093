//! EFS volumes. mount(8) and Docker are real; efs-utils' helper and the NFS server are stand-ins.

mod bad_input;
mod credentials;
pub mod s3_files;
pub mod stand_in;
mod starting;
mod stopping;
mod unmounting;

use ecsd_lab::sim::{REGION, REGISTER, Status};
use ecsd_lab::{Host, Role, Task, wait};
use serde_json::{Value, json};

use self::stand_in::{ACCESS_POINT, FileSystem, HELPER};
use crate::support::*;

#[test]
fn efs_is_mounted_through_the_helper_as_the_task_asks() {
    let host = stand_in::start(Host::builder().setting("ECS_ENGINE_TASK_CLEANUP_WAIT_DURATION=2s"));
    assert_eq!(capabilities(&host.ecs.await_received(REGISTER, 1)), ["efs", "efsAuth"]);

    a_root_directory_is_text_and_cleanup_spares_its_files(&host);
    tls_iam_and_an_access_point_outlast_the_agent(&host);
    an_agent_that_dies_while_mounting_leaves_one_mount(&host);
}

#[test]
fn without_the_helper_efs_is_plain_nfs_and_nothing_that_needs_more_runs() {
    let host = stand_in::start(Host::builder().setting("ECS_VOLUME_PLUGIN_CAPABILITIES=[]"));
    assert_eq!(capabilities(&host.ecs.await_received(REGISTER, 1)), ["efs"]);
    docker_is_given_an_nfs_volume(&host);

    host.write_config("ECS_CLUSTER=lab\nECS_IMAGE_PULL_BEHAVIOR=prefer-cached");
    host.sh(&format!("mv {HELPER} /srv; rm /usr/local/bin/umount"));
    assert_eq!(capabilities(&host.register_again()), ["efs"]);
    docker_is_given_an_nfs_volume(&host);

    let files = FileSystem::new(&host);
    for options in [
        json!({"transitEncryption": "ENABLED"}),
        json!({"authorizationConfig": {"iam": "ENABLED"}}),
        json!({"authorizationConfig": {"accessPointId": ACCESS_POINT}}),
        json!({"fileSystemId": format!("{},soft", files.id)}),
    ] {
        let task = files.mounted_by(Task::new("wanting").role(&Role::new("app")), options);
        bad_input::assert_stops_for(&host, &task, "files");
    }
    assert_eq!(host.sh("docker volume ls -q -f name=wanting"), "");
}

fn capabilities(registration: &Value) -> Vec<&str> {
    let mut names: Vec<_> = attribute_names(registration)
        .into_iter()
        .filter_map(|name| name.strip_prefix("ecs.capability."))
        .filter(|name| name.starts_with("efs"))
        .collect();
    names.sort_unstable();
    names
}

fn with_everything() -> Value {
    json!({
        "rootDirectory": "/",
        "transitEncryption": "ENABLED",
        "transitEncryptionPort": 20049,
        "authorizationConfig": {"iam": "ENABLED", "accessPointId": ACCESS_POINT},
    })
}

fn a_root_directory_is_text_and_cleanup_spares_its_files(host: &Host) {
    const ROOT: &str = "/a,ro b/$HOME/%h";
    let files = FileSystem::new(host);
    let directory = format!("'{}{ROOT}'", files.directory);
    host.sh(&format!("mkdir -p {directory}; echo served >{directory}/page"));
    let configuration = json!({
        "rootDirectory": ROOT,
        "transitEncryption": "DISABLED",
        "authorizationConfig": {"iam": "DISABLED"},
    });
    let task = files.mounted_by(Task::new("plain"), configuration);
    host.ecs.run(&task);
    assert_eq!(host.exec(&task, "app", "echo written >/files/note; cat /files/page"), "served");

    let volume = host.inspect(&task, "app")["Mounts"][0]["Name"].take();
    assert_starts_with(text(&volume), "ecs-plain-3-files-");
    let target = format!("/var/lib/ecs/volumes/{}", text(&volume));
    assert_fields(
        &files.await_call("mount"),
        json!({"device": format!("{}:{ROOT}", files.id), "target": target, "options": {}}),
    );

    host.ecs.stop(&task);
    assert_eq!(files.mount_points(), [""; 0]);
    wait::until("the task to be forgotten", || introspect(host, &task)["Arn"] == "");
    assert_eq!(host.sh("docker volume ls -q; ls /var/lib/ecs/volumes"), "");
    assert_eq!(host.sh(&format!("cat {directory}/{{page,note}}")), "served\nwritten");
}

fn tls_iam_and_an_access_point_outlast_the_agent(host: &Host) {
    let (files, role) = (FileSystem::new(host), Role::new("app"));
    let task = Task::new("secure").role(&role).execution_role(&Role::new("execution"));
    let task = files.mounted_by(task, with_everything());
    host.ecs.run(&task);
    let options = json!({
        "tls": "",
        "tlsport": "20049",
        "iam": "",
        "awscredsuri": files.await_call("mount")["options"]["awscredsuri"],
        "accesspoint": ACCESS_POINT,
    });
    assert_fields(
        &files.await_call("mount"),
        json!({"options": options, "credentials": served(&role)}),
    );

    let tunnel = files.await_call("tunnel")["pid"].take();
    host.restart_agent();
    host.kill_agent();
    prove_agent_works(host);
    host.sh(&format!("grep -q mountpoint /proc/{tunnel}/cmdline"));
    assert_eq!(files.calls("mount").len(), 1);
    host.exec(&task, "app", "echo written >/files/note");
    assert_eq!(host.sh(&format!("cat {}/{ACCESS_POINT}/note", files.directory)), "written");

    host.ecs.stop(&task);
    assert_eq!(files.mount_points(), [""; 0]);
}

/// Sends a task, and waits until its mount hangs.
fn begin_mounting(host: &Host, files: &FileSystem) -> Task {
    let task = files.mounted_by(Task::new("patient"), json!({}));
    files.set_silent(true);
    host.ecs.send(&task);
    assert_eq!(files.await_call("mount")["device"], files.id);
    task
}

fn an_agent_that_dies_while_mounting_leaves_one_mount(host: &Host) {
    let files = FileSystem::new(host);
    let task = begin_mounting(host, &files);
    host.kill_agent();
    host.ecs.run(&FileSystem::new(host).mounted_by(Task::new("other"), json!({})));
    assert_eq!(host.ecs.view(&task).status, Status::Pending);

    files.set_silent(false);
    host.ecs.await_running(&task);
    await_helpers(host, &files);
    assert_eq!(files.times_mounted(), 1);
    host.exec(&task, "app", &format!("test -d /files/{ACCESS_POINT}"));
    host.ecs.stop(&task);
    assert_eq!(files.mount_points(), [""; 0]);
}

/// Waits until no helper is at work on a file system.
fn await_helpers(host: &Host, files: &FileSystem) {
    host.await_sh(&format!("! pgrep -f 'mount[.]efs {}'", files.id));
}

/// The host has no NFS server, so this goes only as far as Docker's search for one.
fn docker_is_given_an_nfs_volume(host: &Host) {
    let files = FileSystem::new(host);
    let task = files.mounted_by(Task::new(&files.id), json!({"rootDirectory": "/site"}));
    let server = format!("{}.efs.{REGION}.amazonaws.com", files.id);
    assert_contains(&host.ecs.run_to_end(&task)["app"].reason, &server);

    let volume =
        host.sh(&format!("docker volume inspect $(docker volume ls -q -f name={})", files.id));
    let options = json!({
        "type": "nfs",
        "device": ":/site",
        "o": format!("addr={server},nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport"),
    });
    let volume: Value = serde_json::from_str(&volume).expect("Docker writes JSON");
    assert_fields(&volume[0], json!({"Driver": "local", "Options": options}));
    assert_eq!(files.calls("mount"), [Value::Null; 0]);
}
