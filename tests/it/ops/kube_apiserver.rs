//! `k8s://` discovery against a real `kube-apiserver`, with the RBAC that is shipped.
//!
//! The API refuses loopback addresses as endpoints. So the test runs itself again in a network namespace
//! that has only a loopback device, and gives that device other addresses.

use std::process::Command;
use std::time::{Duration, Instant};

use super::*;

const INSIDE: &str = "HOPWISE_TEST_IN_NAMESPACE";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/default";
const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";

#[tokio::test]
async fn a_real_api_server_is_followed_with_the_shipped_rbac() {
    if std::env::var_os(INSIDE).is_some() {
        return follow().await;
    }
    let found: Option<Vec<_>> = ["kube-apiserver", "etcd", "curl", "ip"].into_iter().map(tool).collect();
    let Some(mut command) = found.and_then(|_| unshare(&["--net", "--pid", "--fork", "--kill-child"])) else {
        return;
    };
    let setup =
        "PATH=$PATH:/usr/sbin; ip link set lo up && ip address add 192.0.2.1/24 dev lo && exec \"$@\"";
    command.args(["sh", "-c", setup, "sh"]).arg(std::env::current_exe().unwrap()).env(INSIDE, "1");
    let mut process = Process::spawn(command.args(["--exact", std::thread::current().name().unwrap()]));
    // Every wait inside gives up by itself.
    while process.is_running() {
        pause(50).await;
    }
    assert!(process.stdout().contains("1 passed"), "{}", process.stdout());
}

async fn follow() {
    let cluster = Cluster::new().await;
    let _etcd = Process::spawn(cluster.command("etcd").arg("--data-dir=etcd"));
    let api = cluster.start_api().await;
    let rbac = include_str!("../../../config/kubernetes-rbac.yaml");
    let [account, role, binding] = Vec::from_iter(rbac.split("---\n"))[..] else { panic!("three objects") };
    cluster.write("POST", ACCOUNTS, account).await;
    let token = cluster.write("POST", &format!("{ACCOUNTS}/hopwise/token"), "spec: {}").await;
    replace(&cluster.folder.path().join("token"), token["status"]["token"].as_str().unwrap());

    let [first, second] = Mock::several();
    let names = ["192.0.2.11:8000", "192.0.2.12:8000"].map(String::from);
    stand_at(&names[0], &first).await;
    stand_at(&names[1], &second).await;
    let (ready, unready) = (json!({"ready": true}), json!({"ready": false}));
    cluster.write("POST", SLICES, &slice(&[(11, "a", &ready), (12, "b", &unready)])).await;
    let toml = format!(
        "pools.main.replicas = ['k8s://default/vllm:http']\nkubernetes = {{ token_file = {:?}, ca_file = {:?} }}",
        cluster.folder.path().join("token"),
        cluster.folder.path().join("ca.pem"),
    );
    let mut gateway = Served::start_with(&toml, |command| {
        command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env("KUBERNETES_SERVICE_PORT", "6443")
    })
    .await;
    gateway.process.line("403 Forbidden").await;
    cluster.write("POST", &format!("{RBAC}/roles"), role).await;
    cluster.write("POST", &format!("{RBAC}/rolebindings"), binding).await;
    await_replicas(&gateway, [names[0].clone()]).await;

    let answer = Gate::new();
    first.next(held(&answer));
    let stream = begin(&gateway, &Request::stream("Hi")).await;
    let going = json!({"ready": false, "serving": true, "terminating": true});
    let own = format!("{SLICES}/vllm-1");
    cluster.write("PUT", &own, &slice(&[(11, "a", &going), (12, "b", &ready)])).await;
    eventually("the drain", async || replicas(&gateway).await[0]["draining"] == true).await;
    cluster.write("PUT", &own, &slice(&[(12, "c", &ready)])).await;
    eventually("the new pod", async || replicas(&gateway).await[0]["pod"] == "c").await;
    await_replicas(&gateway, [names[1].clone()]).await;
    answer.open();
    assert_ends_whole(stream).await;

    drop(api);
    gateway.await_metric("discovery_up", &[], 0.0).await;
    assert_eq!(gateway.send(&Request::chat("Hi")).await.ok().header("x-hopwise-replica"), names[1]);
    let _api = cluster.start_api().await;
    gateway.await_metric("discovery_up", &[], 1.0).await;
    cluster.write("DELETE", &own, "{}").await;
    eventually("an empty pool", async || replicas(&gateway).await.is_empty()).await;
}

/// Each pod is the last byte of its address, its name and its conditions.
fn slice(pods: &[(u8, &str, &Value)]) -> String {
    let endpoints = pods.iter().map(|(byte, name, conditions)| {
        let pod = json!({"kind": "Pod", "name": name, "uid": name});
        json!({"addresses": [format!("192.0.2.{byte}")], "conditions": conditions, "targetRef": pod})
    });
    let slice = json!({
        "metadata": {"name": "vllm-1", "labels": {"kubernetes.io/service-name": "vllm"}},
        "addressType": "IPv4",
        "ports": [{"name": "metrics", "port": 9000}, {"name": "http", "port": 8000}],
        "endpoints": Value::from_iter(endpoints),
    });
    slice.to_string()
}

/// Makes `replica` answer at `address` too.
async fn stand_at(address: &str, replica: &Mock) {
    let (listener, target) = (tokio::net::TcpListener::bind(address).await.unwrap(), replica.address());
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut far = tokio::net::TcpStream::connect(target).await?;
                tokio::io::copy_bidirectional(&mut near, &mut far).await
            });
        }
    });
}

struct Cluster {
    folder: tempfile::TempDir,
}

impl Cluster {
    async fn new() -> Self {
        let folder = tempfile::TempDir::new().unwrap();
        assert!(Process::run(&["certs", folder.path().to_str().unwrap()]).await.0);
        replace(&folder.path().join("users.csv"), "test-admin,admin,1,system:masters\n");
        Self { folder }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(tool(program).unwrap());
        command.env_clear().current_dir(self.folder.path());
        command
    }

    async fn start_api(&self) -> Process {
        let mut api = Process::spawn(self.command("kube-apiserver").args([
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=192.0.2.1",
            "--service-cluster-ip-range=198.51.100.0/24",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server-key.pem",
            "--token-auth-file=users.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1:6443",
            "--service-account-key-file=client.pem",
            "--service-account-signing-key-file=client-key.pem",
        ]));
        // On a busy machine it takes longer than one wait of the harness.
        let deadline = Instant::now() + Duration::from_secs(150);
        while self.call("GET", SLICES, "").await.is_err()
            || self.call("GET", "/api/v1/namespaces/default", "").await.is_err()
        {
            assert!(api.is_running() && Instant::now() < deadline, "kube-apiserver did not start");
            pause(300).await;
        }
        api
    }

    async fn write(&self, method: &str, path: &str, yaml: &str) -> Value {
        serde_json::from_str(&self.call(method, path, yaml).await.unwrap()).unwrap()
    }

    async fn call(&self, method: &str, path: &str, yaml: &str) -> Result<String, String> {
        let mut curl = self.command("curl");
        curl.args(["-sS", "--fail-with-body", "--max-time", "25", "--cacert", "ca.pem", "-X", method]);
        curl.args(["-H", "authorization: Bearer test-admin", "-H", "content-type: application/yaml"]);
        let mut curl =
            Process::spawn(curl.args(["--data-raw", yaml, &format!("https://127.0.0.1:6443{path}")]));
        if curl.exit().await.success() { Ok(curl.stdout()) } else { Err(curl.stdout() + &curl.stderr()) }
    }
}
