//! A task that crashes the agent again and again.

use ecsd_lab::{Host, Task, wait};

use crate::features::exec;
use crate::support::*;

#[test]
fn a_task_that_keeps_hanging_the_agent_is_failed_and_others_are_spared() {
    let host = Host::builder().start();
    let bystander = Task::idle("bystander");
    host.ecs.run(&bystander);
    // The agent reads this file on its main thread, for a task with ECS Exec.
    exec::install(&host);
    host.sh(&format!("mkdir {0}/config && mkfifo {0}/config/seelog.xml", exec::FILES));
    let poison = exec::task_with_exec("poison");
    host.ecs.send(&poison);

    // The watchdog sends SIGABRT too, but takes half a minute each time.
    for signal in ["KILL", "ABRT", "KILL", "ABRT", "ABRT"] {
        let pid = wait::value("the agent to hang", || {
            let pid = host.unit("MainPID");
            let hangs =
                format!("grep -qE 'wait_for_partner|fifo_open|pipe_wait' /proc/{pid}/wchan");
            host.try_sh(&hangs).is_ok().then_some(pid)
        });
        host.sh(&format!("kill -{signal} {pid}"));
        wait::until("a new agent", || host.unit("MainPID") != pid);
    }

    let stopped = host.ecs.await_stopped(&poison);
    assert_starts_with(&stopped.reason, "AgentCrashError: ");
    host.await_journal_where(&[("TASK_ID", poison.id())], &["crashed while working on the task"]);
    assert!(is_running(&host, &bystander, "app"));
    prove_agent_works(&host);
}
