//! Volumes are mounted side by side, and while their containers wait for something else.

use ecsd_lab::{Container, Eni, Host, Subnet, Task, wait};
use serde_json::{Value, json};

use super::stand_in::{self, FileSystem};
use crate::support::*;

#[test]
fn mounts_wait_only_for_the_network_and_an_early_failure_is_not_final() {
    let host = stand_in::start(Host::builder());
    both_are_mounted_while_an_init_container_runs(&host);
    an_init_container_may_create_the_root_directory(&host);
    an_init_container_may_replace_the_root_directory(&host);
    a_mount_is_undone_if_its_container_never_starts(&host);
}

fn volume(name: &str, files: &FileSystem, root: &str) -> Value {
    let configuration = json!({"fileSystemId": files.id, "rootDirectory": root});
    json!({"name": name, "type": "efs", "efsVolumeConfiguration": configuration})
}

/// `app` waits until the test ends `init`.
fn after_init(task: Task, app: Container) -> Task {
    task.container(Container::idle("init").optional()).container(app.after("init", "SUCCESS"))
}

fn both_are_mounted_while_an_init_container_runs(host: &Host) {
    let (first, second, eni) = (FileSystem::new(host), FileSystem::new(host), Eni::new(5));
    let task = Task::new("two").eni(&eni);
    let task = task.volume(volume("first", &first, "/")).volume(volume("second", &second, "/"));
    let app = Container::idle("app").mount("first", "/first").mount("second", "/second");
    let task = after_init(task, app);
    [&first, &second].iter().for_each(|files| files.set_silent(true));
    let subnet = Subnet::new(host);
    host.ecs.attach(&task, &eni);
    subnet.plug(&eni);
    host.ecs.send(&task);
    for files in [&first, &second] {
        assert_starts_with(text(&files.await_call("mount")["options"]["netns"]), "/proc/");
    }
    host.await_container(&task, "init");

    [&first, &second].iter().for_each(|files| files.set_silent(false));
    host.end_container(&task, "init", 0);
    host.ecs.await_running(&task);
    host.exec(&task, "app", "touch /first/a /second/b");
    host.sh(&format!("ls {}/a {}/b", first.directory, second.directory));
    assert_eq!([first.calls("mount").len(), second.calls("mount").len()], [1, 1]);
    host.ecs.stop(&task);
}

fn an_init_container_may_create_the_root_directory(host: &Host) {
    let files = FileSystem::new(host);
    let task = Task::new("late").volume(volume("files", &files, "/late"));
    let task = after_init(task, Container::idle("app").mount("files", "/files"));
    host.ecs.send(&task);
    files.await_call("mount");
    super::await_helpers(host, &files);
    assert_eq!(files.times_mounted(), 0);

    host.sh(&format!("mkdir {0}/late; touch {0}/late/page", files.directory));
    host.await_container(&task, "init");
    host.end_container(&task, "init", 0);
    host.ecs.await_running(&task);
    assert_eq!(host.exec(&task, "app", "ls /files"), "page");
}

fn an_init_container_may_replace_the_root_directory(host: &Host) {
    let files = FileSystem::new(host);
    host.sh(&format!("mkdir {}/site", files.directory));
    let replace = "rmdir /all/site; mkdir /all/site; touch /all/site/new";
    let task = Task::new("replaced")
        .volume(volume("all", &files, "/"))
        .volume(volume("site", &files, "/site"))
        .container(Container::new("init", replace).optional().mount("all", "/all"))
        .container(Container::idle("app").mount("site", "/site").after("init", "SUCCESS"));
    host.ecs.run(&task);
    assert_eq!(host.exec(&task, "app", "ls /site"), "new");
}

fn a_mount_is_undone_if_its_container_never_starts(host: &Host) {
    let files = FileSystem::new(host);
    let task = Task::new("never").volume(volume("files", &files, "/"));
    let task = after_init(task, Container::idle("app").mount("files", "/files"));
    host.ecs.send(&task);
    wait::until("the mount", || files.times_mounted() == 1);
    host.await_container(&task, "init");
    host.end_container(&task, "init", 1);
    assert_eq!(host.ecs.await_stopped(&task)["app"].runtime_id, None);
    assert_eq!(files.mount_points(), [""; 0]);
}
