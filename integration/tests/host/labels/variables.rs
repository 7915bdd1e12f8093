//! `x-ecsd.expand-env`.

use ecsd_lab::Eni;
use ecsd_lab::sim::{INSTANCE_ID, REGION, ZONE};

use super::*;
use crate::awsvpc;
use crate::features::secrets::{environment, secret, with_execution_role};

const TASK_ID: &str = "{{ecsd.task-id}}";

fn expanding(name: &str, value: &str) -> Container {
    Container::idle(name).label("x-ecsd.expand-env", "true").variable("VALUE", value)
}

#[test]
fn placeholders_are_expanded_in_a_labelled_containers_variables_and_nowhere_else() {
    let (host, subnet) = awsvpc::start(builder());
    host.ecs.put_parameter(REGION, "/password", TASK_ID);
    let facts =
        "{{ecsd.host-ip}} {{ ecsd.instance-id }} {{ecsd.zone}} {{ecsd.region}} {{ecsd.cluster}}";
    let ports = "{{ecsd.host-port.80}} {{ecsd.host-port.81}} {{ecsd.host-port.7002/udp}}";
    let app = expanding("app", &format!("{facts} {TASK_ID} {ports} {{{{.Name}}}} $(id)"))
        .add("secrets", secret("PASSWORD", "/password"))
        .port(80, 0)
        .port(81, 8081)
        .port_range("7000-7003", "udp");
    let plain = Container::idle("plain").variable("VALUE", TASK_ID);
    let task = with_execution_role("web").container(app).container(plain);
    host.ecs.run(&task);

    let published = host.inspect(&task, "app")["NetworkSettings"]["Ports"].take();
    let [web, udp] = ["80/tcp", "7002/udp"].map(|port| text(&published[port][0]["HostPort"]));
    let (variables, id) = (environment(&host, &task, "app"), task.id());
    assert_eq!(
        variables["VALUE"],
        format!(
            "10.0.0.10 {INSTANCE_ID} {ZONE} {REGION} lab {id} {web} 8081 {udp} {{{{.Name}}}} $(id)"
        )
    );
    assert_eq!(variables["PASSWORD"], TASK_ID);
    assert_eq!(environment(&host, &task, "plain")["VALUE"], TASK_ID);

    let (eni, server) = (Eni::new(5), expanding("app", "{{ecsd.host-port.80}}").port(80, 0));
    let on_host = Task::new("host").network("host").container(server.clone());
    let on_eni = Task::new("awsvpc").eni(&eni).container(server);
    host.ecs.run(&on_host);
    awsvpc::attach_and_run(&host, &subnet, &on_eni, &eni);
    assert_eq!([&on_host, &on_eni].map(|it| host.exec(it, "app", "echo $VALUE")), ["80"; 2]);

    let public = Task::new("public").container(expanding("app", "{{ecsd.public-ip}}"));
    assert_refused(&host, &[(public, "variable VALUE: this host has no public-ip")]);
}
