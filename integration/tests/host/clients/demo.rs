//! The demo's program, run as a user runs it. The user's own Docker is that of another test host.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::{env, fs, thread};

use ecsd_lab::{Host, wait};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use super::IDLE;
use crate::support::*;

/// A person at a machine that has Docker.
struct User {
    machine: Host,
    name: String,
}

impl User {
    fn new() -> User {
        // This also builds the CLI's layer, for which no wait on the demo would be long enough.
        let machine = Host::builder().aws_cli().start();
        fs::create_dir(machine.path("/root/bin")).unwrap();
        symlink(machine.path("/usr/bin/docker"), machine.path("/root/bin/docker")).unwrap();
        User { machine, name: format!("test-{}", uuid::Uuid::new_v4()) }
    }

    fn demo(&self, action: &str, arguments: &[&str]) -> Command {
        let at = |path| self.machine.path(path).display().to_string();
        let mut command = Command::new(env!("CARGO_BIN_EXE_ecsd-demo"));
        command
            .args(["--directory", &at("/root"), action, "--name", &self.name])
            .args(arguments)
            .env("PATH", format!("{}:{}", at("/root/bin"), env::var("PATH").unwrap()))
            .env("DOCKER_HOST", format!("unix://{}", at("/run/docker.sock")))
            .env("DOCKER_CONFIG", at("/root/.docker"))
            .env_remove("DOCKER_CONTEXT")
            .stdin(Stdio::null());
        command
    }

    #[track_caller]
    fn shell(&self, script: &str) -> String {
        let output = self.demo("shell", &["sh", "-c", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    #[track_caller]
    fn assert_error(&self, action: &str, arguments: &[&str], part: &str) -> String {
        let mut demo = Running::start(self.demo(action, arguments).stderr(Stdio::piped()));
        assert_eq!(demo.await_exit(), Some(1), "{arguments:?}");
        let said = std::io::read_to_string(demo.child.stderr.take().unwrap()).unwrap();
        assert_starts_with(&said, "error: ");
        assert_contains(&said, part);
        said
    }
}

/// Killed when it is dropped.
struct Running {
    child: Child,
    lines: mpsc::Receiver<String>,
    printed: Vec<String>,
}

impl Running {
    fn start(command: &mut Command) -> Running {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let (stdout, (sender, lines)) = (child.stdout.take().unwrap(), mpsc::channel());
        thread::spawn(move || {
            BufReader::new(stdout).lines().map_while(Result::ok).try_for_each(|it| sender.send(it))
        });
        Running { child, lines, printed: Vec::new() }
    }

    /// Waits for a line, past or to come, that contains all of `parts`.
    #[track_caller]
    fn await_line(&mut self, parts: &[&str]) -> String {
        wait::value(&format!("the demo to print {parts:?}"), || {
            self.printed.extend(self.lines.try_iter());
            self.printed.iter().find(|line| parts.iter().all(|part| line.contains(part))).cloned()
        })
    }

    #[track_caller]
    fn await_exit(&mut self) -> Option<i32> {
        wait::value("the demo to end", || self.child.try_wait().unwrap()).code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if thread::panicking() {
            self.printed.extend(self.lines.try_iter());
            eprintln!("\n--- the demo's output\n{}", self.printed.join("\n"));
        }
    }
}

#[test]
fn the_tour_runs_to_its_end() {
    // Builds the root file system, if need be, outside any deadline.
    drop(Host::builder().boot());
    let mut demo = Running::start(&mut Command::new(env!("CARGO_BIN_EXE_ecsd-demo")));
    demo.await_line(&["rounds answered, 0 failed"]);
    demo.await_line(&["web exited with code 3"]);
    assert_eq!(demo.await_exit(), Some(0));
}

#[test]
fn the_demo_runs_a_users_own_files_and_images_until_it_is_interrupted() {
    let user = User::new();
    write_files(&user.machine);
    bad_input_is_named(&user);

    let arguments =
        ["web.json", "job.json", "typo.json", "--image", "my images.tar.gz", "--image", "job:2"];
    let mut demo = Running::start(&mut user.demo("up", &arguments));
    demo.await_line(&["until you press Ctrl-C"]);
    let before = || demo.printed.iter().take_while(|line| !line.contains("Ctrl-C"));
    for family in ["job:1 ", "typo:1 ", "web:1 "] {
        assert_eq!(before().filter(|line| line.contains(family)).count(), 1, "{family}");
    }
    demo.await_line(&[
        "job:1 ",
        "is STOPPED: Essential container in task exited; job: exit code 2",
    ]);
    demo.await_line(&["typo:1 ", "is STOPPED: Task failed to start"]);
    let binding = demo.await_line(&["web: 80/tcp at localhost:"]);
    let url = binding.rsplit(' ').next().unwrap();
    assert_eq!(
        user.shell(&format!("curl -sf --retry 9 --retry-all-errors {url}/edition")),
        "saved"
    );
    assert_eq!(user.demo("shell", &["sh", "-c", "exit 9"]).status().unwrap().code(), Some(9));
    user.assert_error("up", &[], "a host is already up");

    user.shell(
        "task=$(aws ecs list-tasks --cluster lab --family web --query 'taskArns[0]' --output text)
        aws ecs stop-task --cluster lab --task $task --reason 'by hand'",
    );
    demo.await_line(&["web:1 ", "is STOPPED: by hand"]);

    // Its script removes a host's directory only once all of its processes and cgroups are gone.
    let directory = directory_of_host(&user);
    let mut shell = Running::start(
        &mut user.demo("shell", &["sh", "-c", "echo in; exec sleep 9999"]).stderr(Stdio::null()),
    );
    shell.await_line(&["in"]);
    kill_process(Pid::from_child(&demo.child), Signal::INT).unwrap();
    assert_eq!(demo.await_exit(), Some(130));
    assert!(!directory.exists());
    assert_eq!(shell.await_exit(), Some(1));
    user.assert_error("shell", &["true"], "no host is up");
}

fn write_files(machine: &Host) {
    machine.make_image("web:1", "saved");
    machine.make_image("job:2", "2");
    machine.sh("docker save web:1 | gzip -1 >'/root/my images.tar.gz'; docker rmi web:1");

    // As `describe-task-definition` gives it, with the nulls of the console, saved by PowerShell.
    let serve = format!("httpd -h /; {}", IDLE[2]);
    let web = json!({"tags": [], "taskDefinition": {
        "taskDefinitionArn": "arn:aws:ecs:us-east-1:123456789012:task-definition/web:7",
        "family": "web", "revision": 7, "status": "ACTIVE", "pidMode": null, "memory": 64,
        "executionRoleArn": "arn:aws:iam::123456789012:role/ecsTaskExecutionRole",
        "containerDefinitions": [{
            "name": "web", "image": "web:1", "entryPoint": [], "command": ["sh", "-c", serve],
            "links": null, "portMappings": [{"containerPort": 80, "hostPort": 0}],
            "logConfiguration": {"logDriver": "awslogs", "secretOptions": null, "options": {
                "awslogs-group": "/ecs/web", "awslogs-region": "us-east-1", "awslogs-stream-prefix": "ecs",
            }},
        }],
    }});
    let wide =
        format!("\u{feff}{web:#}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    fs::write(machine.path("/root/web.json"), wide).unwrap();

    let container = json!({"name": "job", "image": "job:2", "command": ["sh", "-c", "exit $(cat /edition)"],
        // Without an execution role, this uses the instance's.
        "logConfiguration": {"logDriver": "awslogs", "options": {"awslogs-group": "jobs", "awslogs-region": "us-east-1"}}});
    let mut job = json!({"family": "job", "networkMode": "awsvpc", "memory": "32", "containerDefinitions": [container]});
    machine.write("/root/job.json", &format!("\u{feff}{job}"));
    job["family"] = "typo".into();
    job["containerDefinitions"][0]["command"] = json!(["no-such-program"]);
    machine.write("/root/typo.json", &job.to_string());
    job["volumes"] = json!([{"name": "data", "efsVolumeConfiguration": {"fileSystemId": "fs-1"}}]);
    machine.write("/root/efs.json", &job.to_string());
    job["containerDefinitions"][0]["links"] = json!(["db"]);
    job["containerDefinitions"][0]["imgae"] = "job:2".into();
    machine.write("/root/many.json", &job.to_string());
    machine.write("/root/comma.json", "{\n\"family\": \"a\",\n}");
    machine.write("/root/list.json", "[]");
}

fn bad_input_is_named(user: &User) {
    let cases: [(&[&str], &str); 9] = [
        (&["absent.json"], "absent.json: No such file"),
        (&["comma.json"], "comma.json: not JSON: trailing comma at line 3"),
        (&["list.json"], "list.json: not a task definition"),
        (
            &["efs.json"],
            "efs.json: The simulator does not support $.volumes[0].efsVolumeConfiguration",
        ),
        (&["my images.tar.gz"], "an image goes after --image"),
        (&["--image", "absent.tar"], "absent.tar: No such file"),
        (&["--image", "absent:1"], "absent:1 is no file, and your Docker says"),
        // Only these two cases boot a host.
        (&["--image", "job.json"], "cannot load job.json"),
        (&["web.json"], "lacks web:1. Add `--image web:1`"),
    ];
    for (arguments, part) in cases {
        user.assert_error("up", arguments, part);
    }
    let said =
        user.assert_error("up", &["many.json", "comma.json", "--image", "absent.tar"], "many.json");
    let faults = [
        "imgae",
        "efsVolumeConfiguration",
        "no other container 'db'",
        "'links' is not",
        "comma.json",
        "absent.tar",
    ];
    faults.iter().for_each(|fault| assert_contains(&said, fault));
    assert_eq!(said.lines().count(), faults.len(), "{said}");
}

fn directory_of_host(user: &User) -> PathBuf {
    let source = user.shell("findmnt -no FSROOT /var/lib/docker");
    let id = source.rsplit('/').nth(1).unwrap();
    let directory = Path::new("/var/tmp/ecsd-lab/hosts").join(id);
    assert!(directory.exists(), "{source}");
    directory
}

#[test]
fn the_sample_with_labels_runs_and_follows_its_secret() {
    let user = User::new();
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/src/bin/demo/labels.json");
    let mut demo = Running::start(&mut user.demo("up", &[sample]));
    demo.await_line(&["Tasks, as they start and stop"]);
    assert_contains(&user.shell("ecsd explain labels"), "x-ecsd.max-runtime=2h (the task stops at");
    user.shell("aws ssm put-parameter --name /demo/password --value second --overwrite");
    wait::until("the container to reload", || user.shell("ecsd logs labels").contains("Reloading"));
    assert_eq!(user.shell("docker exec $(docker ps -q) cat /run/secrets/PASSWORD"), "second");
}
