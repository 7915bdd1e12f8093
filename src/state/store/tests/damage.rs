use std::collections::BTreeMap;

use futures_util::FutureExt;
use rusqlite::config::DbConfig;

use super::*;

const PAGE: usize = 4096;

fn corrupt(directory: &TempDir, name: &str, damage: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let path = directory.path().join(name);
    let mut bytes = fs::read(&path).unwrap();
    damage(&mut bytes);
    fs::write(path, &bytes).unwrap();
    bytes
}

/// Every file but SQLite's index of its log, which any reader writes.
fn snapshot(directory: &TempDir) -> BTreeMap<String, Vec<u8>> {
    let names = files(directory).into_iter().filter(|name| !name.ends_with("-shm"));
    names.map(|name| (name.clone(), fs::read(directory.path().join(name)).unwrap())).collect()
}

fn copy_of(directory: &TempDir) -> TempDir {
    let copy = tempdir().unwrap();
    for (name, bytes) in snapshot(directory) {
        fs::write(copy.path().join(name), bytes).unwrap();
    }
    copy
}

fn new_task(id: &str) -> Arc<Change> {
    let Definition { spec, json } = definition(id, json!({"containers": [{"name": "app"}]}));
    let change = Change::of(&mut Task::new(spec), jiff::Timestamp::now());
    Arc::new(Change { definition: Some(json), ..change })
}

/// What a killed agent leaves: the identity and three tasks, all of them only in the log.
async fn killed() -> TempDir {
    let directory = tempdir().unwrap();
    let (store, _) = open(directory.path()).unwrap();
    store.save_identity(&identity()).await.unwrap();
    for id in ["a", "b", "c"] {
        store.save(new_task(id)).await.unwrap();
    }
    copy_of(&directory)
}

#[track_caller]
fn assert_is_set_aside(directory: &TempDir) {
    let before = fs::read(directory.path().join("agent.db")).unwrap();
    let (_, contents) = open(directory.path()).unwrap();
    assert_eq!((contents.identity, contents.needs_recovery), (Some(identity()), true));
    assert_eq!(contents.tasks, []);
    let asides: Vec<_> = files(directory).into_iter().filter(|name| name.ends_with('Z')).collect();
    assert_eq!(asides.len(), 1, "{asides:?}");
    assert!(fs::read(directory.path().join(&asides[0])).unwrap() == before);
}

#[track_caller]
fn assert_is_refused(directory: &TempDir, cause: &str) {
    let before = snapshot(directory);
    let error = open(directory.path()).err().expect("a refusal");
    assert!(error.is_permanent() && error.to_string().contains(cause), "{error}");
    assert!(snapshot(directory) == before, "{:?}", files(directory));
}

#[tokio::test]
async fn a_damaged_file_is_set_aside_and_the_identity_kept() {
    let (whole, ..) = used().await;
    let damages: [fn(&mut Vec<u8>); 5] = [
        Vec::clear,
        |bytes| bytes.truncate(50),
        |bytes| bytes.truncate(5000),
        |bytes| bytes.truncate(bytes.len() - PAGE),
        |bytes| bytes.fill(b'x'),
    ];
    for damage in damages {
        let directory = copy_of(&whole);
        corrupt(&directory, "agent.db", damage);
        assert_is_set_aside(&directory);
    }
    for page in 0..snapshot(&whole)["agent.db"].len() / PAGE {
        let directory = copy_of(&whole);
        corrupt(&directory, "agent.db", |bytes| bytes[page * PAGE..][..PAGE].fill(0));
        assert_is_set_aside(&directory);
    }
    for change in ["DROP TABLE history", "ALTER TABLE timeline DROP COLUMN took_ms"] {
        let directory = copy_of(&whole);
        sql(&directory).execute_batch(change).unwrap();
        assert_is_set_aside(&directory);
    }
}

#[tokio::test]
async fn saves_that_were_lost_with_the_log_are_missed() {
    let whole = killed().await;
    let (_, contents) = open(copy_of(&whole).path()).unwrap();
    assert_eq!((contents.tasks.len(), contents.needs_recovery), (3, false));

    let damages: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |bytes| bytes[..32].fill(b'x'),
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| {
            let middle = bytes.len() / 2;
            bytes[middle] ^= 1;
        },
    ];
    for damage in damages {
        let directory = copy_of(&whole);
        corrupt(&directory, "agent.db-wal", damage);
        assert_is_set_aside(&directory);
    }
}

#[tokio::test]
async fn a_lagging_or_damaged_tally_and_a_restored_file_are_no_alarm() {
    let whole = killed().await;
    let damages: [fn(&mut Vec<u8>); 3] = [Vec::clear, |it| it.fill(0), |it| it.fill(b'x')];
    for damage in damages {
        let directory = copy_of(&whole);
        corrupt(&directory, commit_counter::FILE, damage);
        assert_eq!(open(directory.path()).unwrap().1.tasks.len(), 3);
    }

    let (directory, task, _) = used().await;
    let backup = snapshot(&directory).remove("agent.db").unwrap();
    let (store, _) = open(directory.path()).unwrap();
    store.save(new_task("later")).await.unwrap();
    store.close().await;
    corrupt(&directory, "agent.db", |bytes| *bytes = backup);
    assert_eq!(open(directory.path()).unwrap().1.tasks, [task]);
}

#[tokio::test]
async fn damage_that_a_query_meets_later_ends_all_saves_and_sets_the_file_aside() {
    let overwrite =
        |directory: &TempDir| drop(corrupt(directory, "agent.db", |it| it[PAGE..].fill(7)));
    let drop_table =
        |directory: &TempDir| sql(directory).execute_batch("DROP TABLE tasks").unwrap();
    for damage in [&overwrite as &dyn Fn(&TempDir), &drop_table] {
        let (directory, ..) = used().await;
        let (store, _) = open(directory.path()).unwrap();
        let empty_cache =
            |worker: &mut StoreWorker| Ok(worker.db.execute_batch("PRAGMA shrink_memory")?);
        store.run(empty_cache).await.unwrap();
        assert!(store.write(|db| db.execute("invalid SQL", [])).await.is_err());
        assert_eq!(store.until_reopen_is_needed().now_or_never(), None);

        store.run(empty_cache).await.unwrap();
        damage(&directory);
        assert!(store.save(new_task("later")).await.is_err());
        assert_eq!(store.until_reopen_is_needed().now_or_never(), Some(()));
        assert!(store.commit(Batch::default()).await.is_err());
        store.close().await;
        assert_is_set_aside(&directory);
    }
}

#[tokio::test]
async fn a_bad_record_of_a_task_costs_only_that_record() {
    let whole = killed().await;
    const B: &str = "WHERE arn LIKE '%/b'";
    for change in [
        format!("UPDATE progress SET progress = '{{' {B}"),
        format!("UPDATE progress SET progress = CAST(x'7bff' AS TEXT) {B}"),
        format!("UPDATE tasks SET definition = x'00' {B}"),
        format!("UPDATE tasks SET definition = replace(definition, '/b', '/z') {B}"),
        format!("UPDATE tasks SET arn = x'ff' {B}"),
        format!("DELETE FROM progress {B}"),
        format!("DELETE FROM tasks {B}"),
    ] {
        let directory = copy_of(&whole);
        sql(&directory).execute_batch(&change).unwrap();
        let (store, contents) = open(directory.path()).unwrap();
        let ids: Vec<_> = contents.tasks.iter().map(|task| task.spec.arn.id()).collect();
        assert_eq!((ids, contents.needs_recovery), (vec!["a", "c"], true), "{change}");
        store.commit(Batch { ends_recovery: true, ..Batch::default() }).await.unwrap();
        store.close().await;
        assert!(!open(directory.path()).unwrap().1.needs_recovery, "{change}");
        assert!(sql(&directory).prepare("SELECT 1 FROM set_aside").unwrap().exists([]).unwrap());
    }
}

#[tokio::test]
async fn a_bad_report_is_made_again_even_after_another_crash() {
    for change in ["report = '7'", "report = x'ff'", "task_arn = x'ff'"] {
        let (directory, _, outbox) = used().await;
        let last = outbox.last().unwrap();
        sql(&directory)
            .execute(
                &format!("UPDATE outbox SET {change} WHERE id = (SELECT max(id) FROM outbox)"),
                [],
            )
            .unwrap();
        open(directory.path()).unwrap().0.close().await;

        let (_, mut contents) = open(directory.path()).unwrap();
        assert_eq!(contents.outbox, outbox[..outbox.len() - 1]);
        let policy = Policy {
            pull_behavior: crate::domain::config::PullBehavior::Always,
            pull_upfront: false,
            stop_timeout: std::time::Duration::from_secs(30),
            report_ipv4_bindings: true,
            report_ipv6_bindings: false,
        };
        let again = contents.tasks[0].advance(policy, jiff::Timestamp::now());
        assert_eq!(again, std::slice::from_ref(last), "{change}");
    }
}

#[tokio::test]
async fn bad_rows_of_any_other_kind_cost_no_task() {
    let (directory, task, outbox) = used().await;
    let rows = "INSERT INTO history VALUES (1, 'x', '{'), (2, 'y', x'ff'), (3, x'ff', '{}');
        INSERT INTO timeline (task_arn, at, event) SELECT arn, x'ff', x'ff' FROM tasks;
        INSERT INTO meta VALUES ('attachment a', x'ff'), ('manifest-timeline', x'ff'), (x'ff', '');
        UPDATE meta SET value = x'ff' WHERE key IN ('identity', 'saves')";
    sql(&directory).execute_batch(rows).unwrap();
    let (store, contents) = open(directory.path()).unwrap();
    assert_eq!((contents.identity, contents.needs_recovery), (Some(identity()), false));
    assert_eq!((&contents.tasks, contents.outbox), (&vec![task.clone()], outbox));
    retire(&store, task).await;
    assert_eq!(store.summaries(Vec::new(), Selection::All).await.unwrap().len(), 1);
}

#[tokio::test]
async fn the_identity_and_its_copy_each_restore_the_other() {
    let (directory, task, _) = used().await;
    let copy = snapshot(&directory).remove("identity.json").unwrap();
    sql(&directory).execute_batch("DELETE FROM meta WHERE key = 'identity'").unwrap();
    open(directory.path()).unwrap().0.close().await;

    corrupt(&directory, "identity.json", Vec::clear);
    let (store, contents) = open(directory.path()).unwrap();
    assert_eq!((contents.identity, contents.tasks), (Some(identity()), vec![task]));
    // The copy is retried until the write succeeds.
    let obstacle = directory.path().join("identity.json.new");
    fs::create_dir(&obstacle).unwrap();
    store.save_identity(&identity()).await.unwrap();
    fs::remove_dir(obstacle).unwrap();
    store.ping().await.unwrap();
    assert_eq!(snapshot(&directory)["identity.json"], copy);

    store.back_up_and_reset().await.unwrap();
    assert_eq!(open(copy_of(&directory).path()).unwrap().1.identity, None);
}

/// Changes what a killed agent left, and keeps that in the log.
async fn killed_after(change: &str) -> TempDir {
    let directory = killed().await;
    let db = sql(&directory);
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).unwrap();
    db.execute_batch(change).unwrap();
    directory
}

#[tokio::test]
async fn a_newer_format_or_an_identity_that_is_lost_twice_is_refused_and_left_alone() {
    let newer = format!("PRAGMA user_version = {}", file::VERSION + 1);
    assert_is_refused(&killed_after(&newer).await, "newer ecsd");
    for change in ["UPDATE meta SET value = '{' WHERE key = 'identity'", "DROP TABLE meta"] {
        let directory = killed_after(change).await;
        corrupt(&directory, "identity.json", |bytes| bytes.truncate(20));
        assert_is_refused(&directory, "identity.json");
    }
}

#[tokio::test]
async fn each_save_is_synced_before_it_counts() {
    const FULL: i32 = 2;
    let directory = tempdir().unwrap();
    let (store, _) = open(directory.path()).unwrap();
    let mode = store.write(|db| db.pragma_query_value(None, "synchronous", |row| row.get(0)));
    assert_eq!(mode.await.ok(), Some(FULL));
}
