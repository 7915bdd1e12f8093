//! Registration and discovery.

use super::*;

#[test]
fn registration_echoes_attributes_and_keeps_the_instance() {
    let bench = Bench::new();
    let first = bench.call(REGISTER, &bench.registration()).1["containerInstance"].take();
    assert_eq!(items(&first["attributes"])[..2], *items(&bench.registration()["attributes"]));
    assert_eq!(first["attributes"][2], json!({"name": "ecs.availability-zone", "value": ZONE}));

    let again =
        with(bench.registration(), "containerInstanceArn", first["containerInstanceArn"].clone());
    assert_eq!(
        bench.call(REGISTER, &with(again, "clientToken", "new")).1["containerInstance"],
        first
    );

    let default = with(bench.registration(), "cluster", "default");
    assert_eq!(bench.call(REGISTER, &default).1["__type"], "ClusterNotFoundException");
    bench.call("CreateCluster", &json!({"clusterName": "default"}));
    bench.call(REGISTER, &default);
    assert_eq!(bench.sim.registered_clusters(), ["lab", "default"]);

    let instance = json!({"cluster": "default", "containerInstance": bench.sim.instance_arn()});
    assert_eq!(
        bench.call(DISCOVER, &with(instance.clone(), "zoneId", "")).1["endpoint"],
        format!("http://{}/acs", bench.ecs)
    );
    bench.call("DeregisterContainerInstance", &instance);
    assert_eq!(bench.call(DISCOVER, &instance).1["__type"], "InactiveInstanceException");
}

#[test]
fn a_wrong_registration_is_a_violation() {
    let bench = Bench::registered();
    let good = || with(bench.registration(), "containerInstanceArn", bench.sim.instance_arn());
    let document: Value = serde_json::from_str(text(&good()["instanceIdentityDocument"])).unwrap();
    for (field, value, problem) in [
        ("versionInfo", json!({}), "$.versionInfo is not a known field"),
        ("cluster", json!("\"lab\""), "$.cluster should be a cluster's name"),
        ("cluster", json!("other"), "has no instance"),
        ("clientToken", json!(7), "$.clientToken should be a string"),
        ("instanceIdentityDocument", document.to_string().into(), "not the bytes that IMDS gave"),
        (
            "totalResources",
            json!([{"name": "PORTS_TCP", "type": "STRINGSET"}]),
            "$.totalResources[0].name",
        ),
        ("tags", json!([]), "should be left out"),
        ("tags", json!([{"key": "AWS:name", "value": ""}]), "keeps for itself"),
        (
            "tags",
            json!([{"key": "a", "value": "1"}, {"key": "a", "value": "2"}]),
            "tag a is sent twice",
        ),
        (
            "platformDevices",
            json!([{"id": "a", "type": "GPU"}, {"id": "a", "type": "GPU"}]),
            "device a is sent twice",
        ),
        ("totalResources", json!([]), "has no CPU"),
        ("attributes", json!([{"name": "tier", "value": "edge"}]), "custom attribute tier"),
        ("attributes", json!([{"name": "ecs.a", "value": "1+2"}]), "an attribute's value"),
        ("attributes", json!([{"value": "edge"}]), "$.attributes[0].name is missing"),
    ] {
        assert_eq!(bench.call(REGISTER, &with(good(), field, value)).0, 400, "{problem}");
        bench.expect_violation(problem);
    }
}
