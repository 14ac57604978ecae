//! Adding templates, with no worker.

use std::collections::HashMap;
use std::fs;

use serde_json::{Value, json};

use super::registry::{LOGIN, Registry};
use super::{digest, noise, tar};
use crate::harness::{Cluster, Http, assert_has, assert_says, json_of, refusal_of, until};

/// An image for `linux/amd64` alone, as an index and its blobs.
struct Oci {
    index: Vec<u8>,
    config: Vec<u8>,
    blobs: HashMap<String, Vec<u8>>,
}

impl Oci {
    fn of(layers: &[Vec<u8>]) -> Self {
        let mut blobs = HashMap::new();
        let mut add = |kind: &str, bytes: &[u8]| {
            let name = format!("sha256:{}", digest(bytes));
            blobs.insert(name.clone(), bytes.to_vec());
            json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": name, "size": bytes.len()})
        };
        let layers: Vec<_> = layers.iter().map(|layer| add("layer.v1.tar", layer)).collect();
        let diff_ids: Vec<_> = layers.iter().map(|layer| &layer["digest"]).collect();
        let config = json!({"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": diff_ids},
                            "config": {"Env": ["A=b=c"], "User": "", "WorkingDir": "/app"}});
        let config = config.to_string().into_bytes();
        let manifest = json!({"config": add("config.v1+json", &config), "layers": layers});
        let mut ours = add("manifest.v1+json", manifest.to_string().as_bytes());
        ours["platform"] = json!({"os": "linux", "architecture": "amd64"});
        let other =
            json!({"digest": "sha256:0", "size": 1, "platform": {"os": "linux", "architecture": "s390x"}});
        let index = json!({"manifests": [other, ours]}).to_string().into_bytes();
        add("index.v1+json", &index);
        Self { index, config, blobs }
    }

    fn layout(&self) -> Vec<(String, Vec<u8>)> {
        let blobs = self
            .blobs
            .iter()
            .map(|(name, bytes)| (format!("blobs/{}", name.replace(':', "/")), bytes.clone()));
        blobs
            .chain([("index.json".into(), self.index.clone()), ("oci-layout".into(), b"{}".into())])
            .collect()
    }
}

#[tokio::test]
async fn one_image_has_one_digest_from_every_source_and_a_bad_source_is_refused_with_its_reason() {
    let (cluster, registry) = (Cluster::start("").await, Registry::start().await);
    let layers = [tar(&[("a", noise(1_200_000))]), tar(&[("b", noise(100))])];
    let (oci, address, home) = (Oci::of(&layers), &registry.address, cluster.home.path());
    let serve = |name: &str, bytes: &[u8]| registry.files.lock().unwrap().insert(name.into(), bytes.into());
    registry.files.lock().unwrap().extend(oci.blobs.clone());
    serve("v1", &oci.index);
    let words = |image: &str| format!("app --platform linux/amd64 --image {image}");
    let refusal =
        async |image: &str| refusal_of(&mut cluster.cli(&format!("template add {}", words(image)))).await;

    let second = format!("sha256:{}", digest(&layers[1]));
    serve(&second, &tar(&[("b", noise(100))]));
    assert_says(&refusal(&format!("{address}/public:v1")).await, "does not have its digest");
    assert_eq!(cluster.http.get("templates/app").await.0, 404);
    serve(&second, &layers[1]);
    let (template, said) =
        cluster.add_template(&words(&format!("{address}/public:v1 --memory-mib 99"))).await;
    assert_says(&said, "uploaded 1 of 2 layers");
    let pinned = format!("{address}/public:v1@sha256:{}", digest(&oci.index));
    assert_has(&template, json!({"source": pinned, "tenant": null, "bytes": layers.concat().len()}));

    serve(&format!("sha256:{}", digest(b"")), &oci.index);
    fs::write(home.join("text.tar"), "no tar\n".repeat(100)).unwrap();
    fs::write(home.join("cut.tar"), &layers[0][..2000]).unwrap();
    for (image, why) in [
        (format!("{address}/private:v1"), "docker login"),
        (format!("{address}/basic:v1"), "docker login"),
        (format!("{address}/public:v2"), "404 Not Found (\"manifest unknown\")"),
        (format!("{address}/public@sha256:{}", digest(b"")), "does not have that digest"),
        (format!("{address}/loop"), "redirects more than 10 times"),
        (format!("{}/text.tar", home.display()), "not a whole tar file"),
        (format!("{}/cut.tar", home.display()), "cut short"),
        (format!("{}/missing", home.display()), "No such file"),
        (format!("{address}/public:v1 --driver bubblewrap"), "bubblewrap cannot run an image"),
        (format!("{address}/public:v1 --disk-mib 0"), "disk_mib"),
    ] {
        assert_says(&refusal(&image).await, why);
    }
    let mut elsewhere = cluster.cli(&format!("template add app --platform linux/riscv64 --image {pinned}"));
    assert_says(&refusal_of(&mut elsewhere).await, "linux/s390x, linux/amd64");

    fs::create_dir(home.join(".docker")).unwrap();
    let logins = json!({"auths": {address: {"auth": LOGIN}}});
    fs::write(home.join(".docker/config.json"), format!("\u{feff}{logins}\r\n")).unwrap();
    fs::create_dir_all(home.join("layout/blobs/sha256")).unwrap();
    oci.layout().iter().for_each(|(name, bytes)| fs::write(home.join("layout").join(name), bytes).unwrap());
    fs::write(home.join("oci.tar"), tar(&oci.layout())).unwrap();
    let saved =
        json!([{"Config": "c.json", "Layers": ["0/layer.tar", "1/layer.tar"]}]).to_string().into_bytes();
    let saved = |second| {
        tar(&[
            ("0/layer.tar", &layers[0]),
            ("1/layer.tar", second),
            ("c.json", &oci.config),
            ("manifest.json", &saved),
        ])
    };
    fs::write(home.join("saved.tar"), saved(&layers[1])).unwrap();
    fs::write(home.join("forged.tar"), saved(&layers[0])).unwrap();
    let local = |name| home.join(name).display().to_string();
    assert_says(&refusal(&local("forged.tar")).await, "does not have that digest");
    let remote = [pinned, format!("{address}/private:v1"), format!("{address}/basic:v1")];
    for image in remote.into_iter().chain(["layout", "oci.tar", "saved.tar"].map(local)) {
        let (again, said) = cluster.add_template(&words(&image)).await;
        assert_has(&again, json!({"image": template["image"], "settings": {"memory_mib": 99}}));
        assert_says(&said, "uploaded 0 of 2 layers");
    }
}

#[tokio::test]
async fn the_store_is_verified_bounded_and_collected_and_a_tenant_has_only_its_own_and_the_shared() {
    let cluster = Cluster::start("[images]\nmax_mib = 3\nkeep_unused = '200ms'").await;
    let (_standby, http) = cluster.another_server();
    until("the standby is ready", async || http.get("/readyz").await.0 == 200).await;
    let put_blob = async |name: &[u8], bytes: &[u8]| {
        http.raw("PUT", &format!("blobs/{}", digest(name)), bytes.to_vec()).await
    };
    let image =
        |bytes: &[u8]| json!({"image": {"layers": [{"digest": digest(bytes), "bytes": bytes.len()}]}});
    let refused = |(status, answer): (u16, Value), expected: u16, why: &str| {
        assert_says(answer["error"]["message"].as_str().unwrap_or_default(), why);
        assert_eq!(status, expected);
    };
    let [kept, dropped, awaited] = [(); 3].map(|()| noise(900_000));

    refused(put_blob(&kept, &dropped).await, 400, &digest(&dropped));
    refused(http.put("templates/shared", image(&kept)).await, 409, "is not stored");
    until("the refused upload is gone", async || cluster.stored_bytes().await == 0).await;
    for blob in [&kept, &dropped, &awaited] {
        assert_eq!(put_blob(blob, blob).await.0, 201);
    }
    fs::write(cluster.home.path().join("large.tar"), tar(&[("a", vec![0; 20 << 20])])).unwrap();
    let mut too_large = cluster.cli("template add large --image large.tar");
    assert_says(&refusal_of(too_large.current_dir(cluster.home.path())).await, "raise images.max_mib");

    let [own, other] = [json!({"role": "tenant", "tenant": "t"}), json!({"role": "tenant", "tenant": "u"})];
    let (own, other) =
        (Http::new(&http.url, &cluster.token(own).await), Http::new(&http.url, &cluster.token(other).await));
    assert_eq!(http.put("templates/shared", image(&kept)).await.0, 201);
    assert_eq!(http.put("templates/own?tenant=t", image(&dropped)).await.0, 201);
    refused(http.put("templates/shared", json!({"settings": {"wram": 1}})).await, 400, "\"wram\" is not one");
    refused(http.put("templates/shared", json!({"settings": {"warm": -1}})).await, 400, "warm");
    refused(http.put("templates/none", json!({"settings": {"warm": 1}})).await, 404, "no template none");
    let changed = json_of(&mut cluster.cli("template set shared --cpu-millis 250 --driver runsc")).await;
    assert_has(&changed, json!({"bytes": 900_000, "settings": {"cpu_millis": 250, "driver": "runsc"}}));

    let names = async |http: &Http| -> Value {
        http.list("templates?").await.iter().map(|one| one["name"].clone()).collect()
    };
    assert_eq!([names(&own).await, names(&other).await], [json!(["own", "shared"]), json!(["shared"])]);
    assert_eq!([other.get("templates/own").await.0, other.delete("templates/own").await.0], [404, 404]);
    refused(other.post("sandboxes", json!({"template": "own"})).await, 400, "no template own");
    refused(own.delete("templates/shared").await, 404, "is shared");

    // A claim that waits keeps its image too.
    assert_eq!(own.post("sandboxes?wait=none", json!({"id": "a", "template": "shared"})).await.0, 201);
    json_of(&mut cluster.cli("template delete shared")).await;
    assert_eq!(own.delete("templates/own").await.0, 200);
    let bus = cluster.bus().await;
    let has = async |bytes: &[u8]| bus.seal_of(digest(bytes).parse().unwrap()).await.unwrap().is_some();
    until("the unused layer goes", async || !has(&dropped).await).await;
    assert!(has(&kept).await && has(&awaited).await);
    own.delete("sandboxes/a").await;
    until("only the upload that awaits its template is left", async || {
        cluster.stored_bytes().await < 1_000_000
    })
    .await;
    assert!(has(&awaited).await);
}
