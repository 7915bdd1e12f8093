mod damage;
mod formats;
mod upstream;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use serde_json::json;
use tempfile::{TempDir, tempdir};

use super::*;
use crate::domain::config::Cluster;
use crate::domain::identity::{Identity, Placement};
use crate::domain::task::tests::{Harness, definition};
use crate::domain::task::*;

fn identity() -> Identity {
    let placement = Placement {
        region: "us-west-2".into(),
        ec2_instance_id: Some("i-1".into()),
        ..Placement::default()
    };
    Identity {
        configured_attributes: Default::default(),
        cluster: Cluster::new("blue"),
        instance_arn: "instance".into(),
        placement,
        zone: Some("us-west-2a".into()),
    }
}

/// A closed store with an identity and a task that has run and stopped.
async fn used() -> (TempDir, Task, Vec<Report>) {
    let containers = json!([{"name": "app", "essential": true, "portMappings": [{"containerPortRange": "80-81"}]}]);
    let mut harness = Harness::new(containers.clone());
    let binding = Binding {
        port: Port::parse("80/tcp").unwrap(),
        host_address: "0.0.0.0".into(),
        host_port: 500,
    };
    harness
        .run()
        .check_health("app", HealthStatus::Unhealthy, "oh")
        .change_container("app", |seen| seen.as_mut().unwrap().bindings = vec![binding]);
    harness.exit("app", 3).task.record_role(
        Role::Execution,
        &CredentialsId::new("role"),
        "arn:role",
    );

    let directory = tempdir().unwrap();
    let (store, _) = open(directory.path()).unwrap();
    store.save_identity(&identity()).await.unwrap();
    let change = Change {
        definition: Some(definition("t1", json!({"containers": containers})).json),
        ..Change::of(&mut harness.task, jiff::Timestamp::now())
    };
    let outbox = vec![(change.arn.clone(), harness.reports.clone())];
    store.commit(Batch { changes: vec![change], outbox, ..Batch::default() }).await.unwrap();
    store.close().await;
    harness.task.compact_if_stopped();
    harness.task.containers.iter_mut().for_each(|container| container.scratch = Default::default());
    (directory, harness.task, harness.reports)
}

/// With every task in `tasks`.
fn open(directory: &std::path::Path) -> Result<(Store, Contents), StoreError> {
    let (store, mut contents) = Store::open(directory)?;
    contents.unpack(|_| true);
    Ok((store, contents))
}

async fn retire(store: &Store, task: Task) {
    store.commit(Batch { retired: vec![task.into()], ..Batch::default() }).await.unwrap();
}

fn sql(directory: &TempDir) -> Connection {
    Connection::open(directory.path().join("agent.db")).unwrap()
}

fn files(directory: &TempDir) -> Vec<String> {
    fs::read_dir(directory)
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[tokio::test]
async fn what_is_saved_reads_back_whole_and_only_root_can_read_it() {
    let (directory, task, outbox) = used().await;
    let (store, contents) = open(directory.path()).unwrap();
    assert_eq!(
        (contents.identity, &contents.tasks, &contents.outbox),
        (Some(identity()), &vec![task], &outbox)
    );
    assert!(!contents.needs_recovery);
    store.back_up_and_reset().await.unwrap();
    for name in files(&directory) {
        assert_eq!(
            fs::metadata(directory.path().join(&name)).unwrap().permissions().mode() & 0o077,
            0,
            "{name}"
        );
    }
}

#[tokio::test]
async fn a_missing_file_is_a_reset() {
    let (directory, ..) = used().await;
    fs::remove_file(directory.path().join("agent.db")).unwrap();
    let (_, contents) = open(directory.path()).unwrap();
    assert!(contents.identity.is_none() && contents.tasks.is_empty() && !contents.needs_recovery);
    assert!(!files(&directory).contains(&"identity.json".to_owned()));
}

#[tokio::test]
async fn a_timeline_keeps_its_beginning_and_its_end() {
    let (directory, task, _) = used().await;
    sql(&directory).execute_batch("DELETE FROM timeline").unwrap();
    let (store, _) = open(directory.path()).unwrap();
    let mut task = task;
    (0..300).for_each(|number| task.add_event(number.to_string()));
    store.save(Arc::new(Change::of(&mut task, jiff::Timestamp::now()))).await.unwrap();
    let kept: String = sql(&directory)
        .query_one("SELECT group_concat(event ORDER BY id) FROM timeline", [], |row| row.get(0))
        .unwrap();
    assert_eq!(
        kept,
        (0..50).chain(150..300).map(|number| number.to_string()).collect::<Vec<_>>().join(",")
    );
}

#[tokio::test]
async fn the_latest_summaries_outlive_their_tasks() {
    let (directory, task, _) = used().await;
    let of = |id: &str| saved_summaries(directory.path(), &Selection::Matching(id.into())).unwrap();
    let before = of("t1").remove(0);
    let (store, _) = open(directory.path()).unwrap();
    retire(&store, task.clone()).await;
    assert_eq!(of("t1"), [TaskSummary { cleaned_up: true, ..before }]);

    for number in 0..200 {
        let later = definition(&format!("later{number}"), json!({"containers": []}));
        retire(&store, Task::new(later.spec)).await;
    }
    assert_eq!((of("t1").len(), of("later").len()), (0, 200));
    store.close().await;
    let finished = open(directory.path()).unwrap().1.finished;
    assert!(finished.contains(&task.spec.arn), "a late payload would run it again");
    assert!(!finished.contains(&TaskArn::parse("task/other").unwrap()));
}

#[tokio::test]
async fn the_list_of_finished_tasks_is_bounded_and_spares_other_rows() {
    let (directory, ..) = used().await;
    let arn = |number: u32| TaskArn::parse(&format!("task/t{number}")).unwrap();
    let (store, _) = open(directory.path()).unwrap();
    let save_all =
        move |db: &Connection| (0..10_050).try_for_each(|it| finished::save(db, &arn(it)));
    store.write(save_all).await.unwrap();
    store.close().await;

    let (_, contents) = open(directory.path()).unwrap();
    let is_kept = [49, 50, 10_049].map(|number| contents.finished.contains(&arn(number)));
    assert_eq!((is_kept, contents.identity), ([false, true, true], Some(identity())));
}

#[tokio::test]
async fn a_task_that_only_awaits_its_cleanup_is_loaded_packed() {
    let (directory, task, _) = used().await;
    let (_, Contents { tasks, settled, .. }) = Store::open(directory.path()).unwrap();
    assert_eq!((tasks, Vec::from_iter(settled.iter().map(|it| it.unpack()))), (vec![], vec![task]));
}
