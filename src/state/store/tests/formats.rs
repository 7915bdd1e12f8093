use std::collections::BTreeSet;

use super::*;

fn sample_of(version: u32) -> TempDir {
    let path =
        format!("{}/src/state/store/samples/format-{version}.sql", env!("CARGO_MANIFEST_DIR"));
    let dump = fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("format {version} needs the sample {path}: {error}"));
    let directory = tempdir().unwrap();
    sql(&directory).execute_batch(&dump).unwrap();
    directory
}

/// Its version, and every column and index.
fn layout(directory: &TempDir) -> (u32, BTreeSet<String>) {
    let db = sql(directory);
    let query = "SELECT concat_ws(' ', s.type, s.name, c.name, c.type)
                 FROM sqlite_schema s LEFT JOIN pragma_table_info(s.name) c";
    let mut query = db.prepare(query).unwrap();
    let parts = query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    (db.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap(), parts)
}

#[tokio::test]
async fn every_format_has_a_sample_that_opens_and_the_last_is_of_todays_tables() {
    for version in 1..=file::VERSION {
        let sample = sample_of(version);
        assert_eq!(layout(&sample).0, version);
        let (_, contents) = open(sample.path()).unwrap();
        assert!(contents.identity.is_some() && !contents.needs_recovery, "format {version}");
        assert!(!contents.tasks.is_empty() && !contents.outbox.is_empty(), "format {version}");
    }
    assert_eq!(layout(&used().await.0), layout(&sample_of(file::VERSION)));
}

#[test]
fn a_file_of_format_1_opens_whole() {
    let directory = sample_of(1);
    let (_, Contents { identity: saved, tasks, outbox, needs_recovery, .. }) =
        open(directory.path()).unwrap();
    assert_eq!((saved, needs_recovery), (Some(identity()), false));
    let (task, app) = (&tasks[0], &tasks[0].containers[0]);
    assert_eq!(
        (task.status, &task.execution_role),
        (Status::Stopped, &Some(CredentialsId::new("role")))
    );
    assert_eq!((app.exit_code, app.health().unwrap().output.as_str()), (Some(3), "oh"));
    let statuses: Vec<_> = outbox.iter().map(|report| report.status).collect();
    assert_eq!(statuses, [ReportedStatus::Running, ReportedStatus::Stopped]);
    assert_eq!(outbox[1].containers[0].bindings[0].further_ports, Some(1));
    let summaries = saved_summaries(directory.path(), &Selection::All).unwrap();
    let outlines: Vec<_> = summaries.iter().map(|it| (it.id.as_str(), it.timeline.len())).collect();
    assert_eq!(outlines, [("t0", 1), ("t1", 7)]);
}
