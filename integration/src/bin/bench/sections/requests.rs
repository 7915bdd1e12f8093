//! Credentials and task metadata under wrk, compared with a server that does no work.

use std::cell::Cell;
use std::net::TcpListener;
use std::process::Command;
use std::{io, thread};

use ecsd_lab::Host;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Options;
use crate::bench_host::BenchHost;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit, interleave};
use crate::usage::field;

const AGENT: &str = "http://127.0.0.1:51679";
const BASELINE_ADDRESS: &str = "127.0.0.1:8200";

pub fn run(options: &Options, report: &mut Report) -> BenchHost {
    let bench = BenchHost::start(
        BenchHost::builder(options)
            .setting("ECS_TASK_METADATA_RPS_LIMIT=10000000,10000000")
            .setting("ECS_LOG_MAX_ROLL_COUNT=1000"),
    );
    let (host, tasks) = (&bench.host, bench.tasks(1));
    bench.run(&tasks);
    let variable = |name| host.exec(&tasks[0], "app", &format!("echo ${name}"));
    let credentials_url = format!("{AGENT}{}", variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"));
    let metadata_uri = variable("ECS_CONTAINER_METADATA_URI_V4");
    let (_, endpoint) = metadata_uri.split_once("/v4/").expect("the task has a metadata URI");
    let metadata_url = format!("{AGENT}/v4/{endpoint}/task");

    // wrk would take a redirect for a success.
    let [_, metadata_reply] = [&credentials_url, &metadata_url].map(|url| {
        let reply = host.get(url);
        assert_eq!(reply.status, 200, "{url} answered {reply:?}");
        reply.body
    });
    let listener = host.network.listen(BASELINE_ADDRESS);
    thread::spawn(move || repeat_reply(listener, &metadata_reply));

    let load = |url: &str| {
        bench.settle();
        wrk(host, url, options.load)
    };
    let served = Cell::new(0.0);
    let credentials = || {
        let (requests, rate) = load(&credentials_url);
        served.set(served.get() + requests);
        rate
    };
    let (repeats, baseline_url) = (options.repeats_or(3), format!("http://{BASELINE_ADDRESS}/"));
    let [credentials, metadata, baseline] =
        interleave(repeats, [&credentials, &|| load(&metadata_url).1, &|| load(&baseline_url).1])
            .map(|rates| Samples::new(Unit::PerSecond, rates));
    bench.settle();
    let lines = host.sh("cat /var/log/ecs/audit.log* | grep -c GetCredentials || true");
    // Requests that are in flight when wrk stops are logged, but wrk does not count them.
    let audited = (100.0 * lines.parse::<f64>().expect("a count") / served.get()).min(100.0);

    report.add(
        Row::new("Credentials requests", credentials)
            .baseline(baseline.clone())
            .target(Target::AtLeastOfOther(3.0))
            .void_unless(audited >= 99.0, "the audit log misses requests"),
    );
    report.add(Row::new("... of which in the audit log", Samples::new(Unit::Percent, [audited])));
    report.add(
        Row::new("v4 task metadata requests", metadata)
            .baseline(baseline)
            .target(Target::AtLeastOfOther(3.0)),
    );
    report.note(format!(
        "Requests: {repeats} x {} s of wrk with 2 threads and 16 connections, on the same CPUs, \
         with the rate limit lifted. The baseline is one thread that repeats a canned reply.",
        options.load
    ));
    bench
}

/// Returns the number of requests and their rate.
fn wrk(host: &Host, url: &str, seconds: u64) -> (f64, f64) {
    let mut command = Command::new("wrk");
    command.args(["--threads=2", "--connections=16", &format!("--duration={seconds}s"), url]);
    let output = host.network.enter(|| command.output()).expect("run wrk");
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && !text.contains("Non-2xx") && !text.contains("Socket errors"),
        "requests to {url} failed:\n{text}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let requests =
        text.lines().find_map(|line| line.split_once(" requests in ")?.0.trim().parse().ok());
    requests.zip(field(&text, "Requests/sec:")).unwrap_or_else(|| panic!("wrk said:\n{text}"))
}

/// On loopback, and with wrk waiting for each reply, one read is one request.
fn repeat_reply(listener: TcpListener, body: &str) -> io::Result<()> {
    let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let listener = tokio::net::TcpListener::from_std(listener)?;
        loop {
            let ((mut stream, _), reply) = (listener.accept().await?, reply.clone());
            tokio::spawn(async move {
                let mut request = [0; 1024];
                while stream.read(&mut request).await? > 0 {
                    stream.write_all(reply.as_bytes()).await?;
                }
                io::Result::Ok(())
            });
        }
    })
}
