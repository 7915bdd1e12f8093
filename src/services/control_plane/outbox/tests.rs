use std::sync::Arc;

use super::*;
use crate::domain::task::ReportedStatus::{self, Running, Stopped};
use crate::health::{Condition, Conditions, Heartbeats};
use crate::state::store::{Backend, Batch, Contents, RecordsStatus, StoreError, TaskCopy};

const MINUTE: Duration = Duration::from_mins(1);

struct WorkingDisk;

#[async_trait]
impl Backend for WorkingDisk {
    async fn commit(&self, _: Batch) -> Result<(), StoreError> {
        Ok(())
    }

    fn write_copy(&self, _: &TaskArn, _: Option<&TaskCopy>) {}
}

/// The time of each call, its report, and whether ECS accepted it.
type Calls = Arc<std::sync::Mutex<Vec<(Duration, Report, bool)>>>;

/// `refuse` gives the error code for a call at some time, if it fails.
struct ScriptedEcs<F> {
    began: Instant,
    refuse: F,
    calls: Calls,
}

#[async_trait]
impl<F: Fn(Duration, &Report) -> Option<&'static str> + Send + Sync> ReportSink for ScriptedEcs<F> {
    async fn submit(&self, report: &Report) -> Result<(), AwsError> {
        sleep(Duration::from_millis(20)).await;
        let code = (self.refuse)(self.began.elapsed(), report);
        self.calls.lock().unwrap().push((self.began.elapsed(), report.clone(), code.is_none()));
        let Some(code) = code.map(String::from) else { return Ok(()) };
        Err(AwsError::Refused { status: 400, code, message: String::new(), request_id: None })
    }
}

fn report(task: usize, status: ReportedStatus) -> Report {
    Report {
        task: TaskArn::parse(&format!("task/t{task}")).unwrap(),
        status,
        reason: None,
        containers: Vec::new(),
        agents: Vec::new(),
        pull_started_at: None,
        pull_stopped_at: None,
        execution_stopped_at: None,
    }
}

fn start(
    outbox: Vec<Report>,
    refuse: impl Fn(Duration, &Report) -> Option<&'static str> + Send + Sync + 'static,
) -> (TaskRecords, Calls) {
    let (conditions, calls) = (Conditions::default(), Calls::default());
    let mut contents = Contents { outbox, ..Contents::default() };
    let (records, new) = TaskRecords::with_backend(
        Box::new(WorkingDisk),
        &mut contents,
        RecordsStatus::new(&conditions, Default::default()),
    );
    let ecs = ScriptedEcs { began: Instant::now(), refuse, calls: calls.clone() };
    tokio::spawn(records.clone().run_writer());
    let undelivered = conditions.handle(Condition::ReportsUndelivered);
    let outbox = Outbox::with_sink(Box::new(ecs), records.clone(), &undelivered);
    tokio::spawn(
        outbox.run(new, Heartbeats::new(tokio::time::Instant::now()).register("the outbox")),
    );
    (records, calls)
}

/// The minute and the status of each report that ECS accepted.
fn taken(calls: &Calls) -> Vec<(u64, ReportedStatus)> {
    let calls = calls.lock().unwrap();
    let taken = calls.iter().filter(|(_, _, is_taken)| *is_taken);
    taken.map(|(at, report, _)| (at.as_secs() / 60, report.status)).collect()
}

#[tokio::test(start_paused = true)]
async fn a_tasks_latest_status_outlasts_hours_of_refusals() {
    for status in [Running, Stopped] {
        let (_, calls) = start(vec![report(0, status)], |at, _| {
            (at < 180 * MINUTE).then_some("ClientException")
        });
        sleep(190 * MINUTE).await;
        assert_eq!(taken(&calls), [(180, status)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_report_gives_way_to_a_later_status_but_an_outage_does_not_count() {
    let (_, calls) = start(vec![report(0, Running), report(0, Stopped)], |at, report| match at {
        _ if at < 60 * MINUTE => Some("ServerException"),
        _ => (report.status == Running).then_some("ClientException"),
    });
    sleep(90 * MINUTE).await;
    assert!(matches!(taken(&calls)[..], [(70..73, Stopped)]), "{:?}", taken(&calls));
}

#[tokio::test(start_paused = true)]
async fn a_stop_that_was_called_invalid_is_sent_again_when_ecs_asks_for_the_stop() {
    let stop = report(0, Stopped);
    let (records, calls) =
        start(vec![stop.clone()], |at, _| (at < MINUTE).then_some("InvalidParameterException"));
    sleep(5 * MINUTE).await;
    for _ in 0..2 {
        records.repeat_refused_stop(&stop.task);
        sleep(MINUTE).await;
    }
    assert_eq!(taken(&calls), [(5, Stopped)]);
}

#[tokio::test(start_paused = true)]
async fn the_whole_host_backs_off_and_then_catches_up() {
    for code in ["ThrottlingException", "ServerException", "AccessDeniedException"] {
        let outage = Duration::from_secs(90);
        let reports = (0..295).map(|task| report(task, Stopped)).collect();
        let (_, calls) = start(reports, move |at, _| (at < outage).then_some(code));
        sleep(outage).await;
        let refused = calls.lock().unwrap().len();
        assert!(refused <= 25, "{refused} calls with {code}");
        sleep(Duration::from_secs(40)).await;
        assert_eq!(taken(&calls).len(), 295, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn refused_reports_are_retried_at_one_pace_for_the_whole_host() {
    let reports = (0..295).map(|task| report(task, Stopped)).collect();
    let (_, calls) = start(reports, |at, _| (at < 2 * MINUTE).then_some("ClientException"));
    sleep(2 * MINUTE).await;
    assert!(calls.lock().unwrap().len() <= 295 + 4 * 120);
    sleep(2 * MINUTE).await;
    assert_eq!(taken(&calls).len(), 295);
}

#[tokio::test(start_paused = true)]
async fn reports_that_always_fail_do_not_delay_another_task() {
    for (failing, code) in [(1, "ServerException"), (2, "ServerException"), (50, "ClientException")]
    {
        let reports = (0..=failing).map(|task| report(task, Stopped)).collect();
        let (records, calls) = start(reports, move |at, report| match report.task.id() {
            "t0" => (at < MINUTE).then_some("InvalidParameterException"),
            _ => Some(code),
        });
        sleep(10 * MINUTE).await;
        records.repeat_refused_stop(&report(0, Stopped).task);
        sleep(Duration::from_secs(3)).await;
        assert_eq!(taken(&calls), [(10, Stopped)], "{failing} with {code}");
    }
}
