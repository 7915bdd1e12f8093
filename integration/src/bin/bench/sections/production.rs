//! The start of a task as a service has it, compared with the same containers by plain calls to Docker.

use std::cell::Cell;
use std::time::Duration;

use ecsd_lab::host::REGISTRY;
use ecsd_lab::sim::{GET_PARAMETERS, GET_SECRET, REGION};
use ecsd_lab::{Container, Eni, Fault, Role, Subnet, Task};
use jiff::Timestamp;
use serde_json::json;

use crate::Options;
use crate::arrivals::{Arrivals, milliseconds};
use crate::baseline::{Template, remove_copies, side_by_side};
use crate::bench_host::{BenchHost, QUICK_CLEANUP, SLEEP};
use crate::docker::Docker;
use crate::report::{Report, Row, Target};
use crate::samples::{Samples, Unit, interleave};

const SECRET_LATENCY: Duration = Duration::from_millis(200);
const LARGE_MIB: u32 = 200;
const PAUSE: &str = "~internal~ecs~pause";
const COPIES: [&str; 4] = ["baseline-pause", "baseline-init", "baseline-sidecar", "baseline-app"];

/// That of the application.
#[derive(Clone, Copy, PartialEq)]
pub enum Image {
    Cached,
    Absent,
}

struct Production<'a> {
    bench: &'a BenchHost,
    subnet: Subnet,
    image: Image,
    secret_arn: String,
    next_eni: Cell<u8>,
}

fn image_of(container: &str) -> String {
    format!("{REGISTRY}/{container}:1")
}

pub fn run(options: &Options, image: Image, report: &mut Report) -> BenchHost {
    let bench = BenchHost::start(BenchHost::default_builder(options).setting(QUICK_CLEANUP));
    let production = Production::set_up(&bench, image);
    let repeats = options.repeats_or(9);

    // The first task is slower, as nothing is cached. It is only the template for the baseline.
    let (first, _) = production.start_task();
    let template = |name| Template::of(bench.host.inspect(&first, name), &first);
    let templates = [PAUSE, "init", "sidecar", "app"]
        .map(|name| if name == PAUSE { template(name) } else { template(name).joining(COPIES[0]) });
    bench.remove(&[first]);

    let by_agent = || {
        let (task, time) = production.start_task();
        bench.remove(&[task]);
        time
    };
    let [agent, baseline] = interleave(repeats, [&by_agent, &|| production.by_docker(&templates)])
        .map(|times| Samples::new(Unit::Milliseconds, times));
    let (figure, target, method) = match image {
        Image::Cached => (
            "A production task to RUNNING submitted".into(),
            1.15,
            format!(
                "{repeats} runs of an awsvpc task with an init container (SUCCESS), a sidecar (START) and an \
             application with two secrets that take {SECRET_LATENCY:?} each. The images are cached, and \
             their tags are looked up in a registry on the host. The baseline starts copies of the four \
             containers in the same order through Docker's API, with no secrets, lookups or ENI."
            ),
        ),
        Image::Absent => (
            format!("The same with an uncached {LARGE_MIB} MiB image"),
            1.05,
            format!(
                "{repeats} runs in which the host lacks the application's image, one layer of {LARGE_MIB} MiB \
             of random bytes. The baseline first pulls it."
            ),
        ),
    };
    report.add(Row::new(figure, agent).baseline(baseline).target(Target::Ratio(target)));
    report.note(format!("Production: {method}"));
    drop(production);
    bench
}

impl<'a> Production<'a> {
    fn set_up(bench: &'a BenchHost, image: Image) -> Self {
        let host = &bench.host;
        host.start_registry();
        for name in ["init", "sidecar", "app"] {
            host.make_image(&image_of(name), name);
        }
        if image == Image::Absent {
            host.sh(&format!(
                "docker run --name large --network none {app} sh -c 'head -c {LARGE_MIB}m /dev/urandom >/data'
                docker export large | docker import - {app}; docker rm large; docker image prune -f",
                app = image_of("app")
            ));
        }
        for name in ["init", "sidecar", "app"] {
            host.sh(&format!("docker push {}", image_of(name)));
        }
        host.ecs.put_parameter(REGION, "/password", "first");
        let secret_arn = host.ecs.put_secret(REGION, "key", "second").arn;
        for call in [GET_PARAMETERS, GET_SECRET] {
            host.ecs.fail(call, Fault::Delay(SECRET_LATENCY));
        }
        Self { bench, subnet: Subnet::new(host), image, secret_arn, next_eni: Cell::new(10) }
    }

    fn task(&self, eni: &Eni) -> Task {
        let container = |name, script| Container::new(name, script).image(&image_of(name));
        let secret = |name, provider, from: &str| {
            json!({
                "name": name, "provider": provider, "valueFrom": from, "region": REGION,
                "type": "ENVIRONMENT_VARIABLE", "target": "CONTAINER",
            })
        };
        let app = container("app", SLEEP)
            .after("init", "SUCCESS")
            .after("sidecar", "START")
            .add("secrets", secret("PASSWORD", "ssm", "/password"))
            .add("secrets", secret("KEY", "asm", &self.secret_arn));
        Task::new("production")
            .eni(eni)
            .role(&Role::new("task"))
            .execution_role(&Role::new("execution"))
            .container(container("init", "true").optional())
            .container(container("sidecar", SLEEP))
            .container(app)
    }

    fn prepare_run(&self) {
        if self.image == Image::Absent {
            let (host, repository) = (&self.bench.host, format!("{REGISTRY}/app"));
            host.sh(&format!("docker images -q {repository} | sort -u | xargs -r docker rmi -f"));
            assert_eq!(host.sh(&format!("docker images -q {repository}")), "");
        }
        self.bench.settle();
    }

    /// ECS sends the task once its ENI is attached, so that is not timed.
    fn start_task(&self) -> (Task, f64) {
        let (ecs, eni) = (&self.bench.host.ecs, Eni::new(self.next_eni.get()));
        self.next_eni.update(|number| number + 1);
        let task = self.task(&eni);
        ecs.attach(&task, &eni);
        self.subnet.plug(&eni);
        ecs.await_attached(&eni);
        self.prepare_run();
        let began = Timestamp::now();
        ecs.run(&task);
        let arrivals = Arrivals::since(ecs, began);
        let time =
            milliseconds(arrivals.first("PayloadMessage"), arrivals.report(&task, "RUNNING"));
        (task, time)
    }

    fn by_docker(&self, templates: &[Template; 4]) -> f64 {
        let docker = &Docker::of(&self.bench.host);
        let start = |which: usize| templates[which].create_and_start(docker, COPIES[which], 0);
        self.prepare_run();
        let began = Timestamp::now();
        if self.image == Image::Absent {
            docker.pull(&image_of("app"));
        }
        start(0);
        side_by_side(2, |which| {
            start(1 + which);
            if which == 0 {
                docker.call("POST", &format!("/containers/{}/wait", COPIES[1]), "");
            }
        });
        start(3);
        let time = milliseconds(began, Timestamp::now());
        remove_copies(&self.bench.host, &COPIES.map(String::from));
        time
    }
}
