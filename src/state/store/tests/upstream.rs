use super::*;
use crate::domain::go_agent::tests::{INSTANCE, SECRET, Sample, with_large_leaves};

fn left_by_upstream(bytes: &[u8]) -> TempDir {
    let directory = tempdir().unwrap();
    fs::write(directory.path().join("agent.db"), bytes).unwrap();
    directory
}

#[tokio::test]
async fn upstreams_file_is_imported_once_and_no_file_keeps_its_secrets() {
    let image =
        json!({"Image": {"ImageID": "sha256:1", "Names": ["app:1"]}, "PullSucceeded": true});
    let original = Sample::with_task().put("images", "sha256:1", &image).bytes();
    let directory = left_by_upstream(&original);
    // Leftovers from a crashed import, or from an earlier installation of ecsd.
    for stale in ["agent.db.new", "agent.db.upstream", "agent.db-wal", "identity.json"] {
        fs::write(directory.path().join(stale), "stale").unwrap();
    }

    let (store, first) = open(directory.path()).unwrap();
    assert_eq!(first.identity.unwrap().instance_arn, INSTANCE);
    assert_eq!((first.tasks[0].status, first.manifest_timeline), (Status::Running, Some(7)));
    assert_eq!(first.takeover.unwrap().images[0].name, "app:1");
    assert!(first.pulled_images.contains("app:1"));
    store.finish_takeover().await.unwrap();
    store.close().await;

    let (store, second) = open(directory.path()).unwrap();
    store.close().await;
    assert_eq!((second.tasks, second.takeover), (first.tasks, None));
    let has_secret = |name: &String| {
        String::from_utf8_lossy(&fs::read(directory.path().join(name)).unwrap()).contains(SECRET)
    };
    assert_eq!(files(&directory).into_iter().find(has_secret), None);
    for stale in ["agent.db.upstream", "identity.json"] {
        assert!(!files(&directory).contains(&stale.to_owned()));
    }
}

#[test]
fn a_file_that_upstream_has_open_is_left_until_it_lets_go() {
    let directory = left_by_upstream(&Sample::with_task().bytes());
    let held = fs::File::open(directory.path().join("agent.db")).unwrap();
    held.lock().unwrap();
    assert!(matches!(open(directory.path()), Err(StoreError::InUse(_))));
    assert!(matches!(file::open_to_read(directory.path()), Err(StoreError::NotOurs(_))));
    assert_eq!(files(&directory), ["agent.db"]);
    held.unlock().unwrap();
    assert_eq!(open(directory.path()).unwrap().1.tasks.len(), 1);
}

#[test]
fn a_truncated_file_of_upstreams_is_set_aside() {
    let bytes = &Sample::with_task().bytes()[..9000];
    let directory = left_by_upstream(bytes);
    let (_, contents) = open(directory.path()).unwrap();
    assert_eq!((contents.identity, contents.takeover), (None, Some(Takeover::default())));
    let aside = files(&directory).into_iter().find(|name| name.contains("damaged")).unwrap();
    assert!(fs::read(directory.path().join(aside)).unwrap() == bytes);
}

#[test]
fn an_oversized_file_of_upstreams_is_refused_for_good_and_left_alone() {
    let directory = left_by_upstream(&with_large_leaves(5));
    let error = open(directory.path()).err().unwrap();
    assert!(error.is_permanent() && error.to_string().contains("more than 256 MiB"), "{error}");
    assert_eq!(files(&directory), ["agent.db"]);
}
