use std::path::Path;

use futures_util::FutureExt;

use super::system::{MemoryLimit, cgroup_limit};
use super::*;

fn budget<const N: usize>(
    connections: usize,
    memory: usize,
    weights: [f32; N],
) -> (Arc<Budget>, [Arc<Share>; N]) {
    let shares = weights.map(|weight| {
        let share = Arc::new(Share::default());
        share.set_weight(weight);
        share
    });
    let budget = Arc::new(Budget::default());
    budget.configure(Limits { connections, memory, bodies: memory }, shares.clone());
    (budget, shares)
}

/// A request that holds `bytes`, and ends when it is evicted.
async fn start(budget: &Arc<Budget>, share: &Arc<Share>, bytes: usize) -> bool {
    let open = budget.open(0, None);
    let Ok(admission) = open.admit(share, bytes).await else { return false };
    tokio::spawn(async move {
        open.slot.evicted().await;
        drop(admission);
    });
    true
}

#[tokio::test]
async fn tenants_that_all_want_everything_end_up_with_their_weights() {
    for (connections, memory, resource, each) in
        [(12, usize::MAX, Resource::Connections, 1), (100, 1200, Resource::Memory, 100)]
    {
        let (budget, shares) = budget(connections, memory, [1.0, 2.0, 3.0]);
        let mut held = Vec::new();
        for share in &shares {
            while start(&budget, share, 100).await {}
            held.push(shares.each_ref().map(|share| share.used(resource) / each));
        }
        assert_eq!(held, [[12, 0, 0], [4, 8, 0], [2, 4, 6]]);
        assert!(!start(&budget, &shares[0], 100).await);
    }
}

#[tokio::test]
async fn the_largest_request_is_the_one_that_gives_way() {
    let (budget, [a, b]) = budget(100, 1000, [1.0, 1.0]);
    for bytes in [100, 700, 100, 100] {
        assert!(start(&budget, &a, bytes).await);
    }
    assert!(start(&budget, &b, 200).await);
    assert_eq!((a.used(Resource::Memory), budget.evictions()[1].1), (300, 1));
}

#[test]
fn a_refused_claim_and_a_dropped_one_hold_nothing() {
    let (budget, [share]) = budget(1, 8 << 20, [1.0]);
    let mut bodies = [(); 2].map(|()| Held::new(&budget, &share, Resource::Bodies));
    assert!(bodies[0].claim(5 << 20).now_or_never().unwrap().is_ok());
    assert!(bodies[1].claim(2 << 20).now_or_never().unwrap().is_err());
    assert!(!bodies[1].try_grow(2 << 20));
    assert_eq!(budget.total(Resource::Memory), 5 << 20);
    drop(bodies);
    assert_eq!([budget.total(Resource::Memory), share.used(Resource::Bodies)], [0, 0]);
}

#[test]
fn the_limit_is_the_least_of_any_cgroup_above_the_process() {
    let limit = |groups: &str, mount: &str, files: &[(&str, &str)]| {
        let own = [("/proc/self/cgroup", groups), ("/proc/self/mountinfo", mount)];
        let read = |path: &Path| {
            own.iter()
                .chain(files)
                .find(|(name, _)| Path::new(name) == path)
                .map(|(_, text)| text.to_string())
        };
        cgroup_limit(read)
    };
    let version_2 = "30 24 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw";
    let nested =
        [("/cg/pod/app/memory.max", "max\n"), ("/cg/pod/memory.max", "300\n"), ("/cg/other/memory.max", "1")];
    assert_eq!(limit("0::/pod/app\n", version_2, &nested), Some(300));
    assert_eq!(limit("0::/\n", version_2, &[("/cg/memory.max", "200\n")]), Some(200));
    assert_eq!(limit("0::/\n", version_2, &[("/cg/memory.max", "max\n")]), None);

    let version_1 = |root: &str| format!("36 32 0:33 {root} /cg/memory rw - cgroup cgroup rw,memory");
    let groups = "5:cpu:/other\n4:memory:/docker/app\n0::/\n";
    let files =
        [("/cg/memory/memory.limit_in_bytes", "900"), ("/cg/memory/docker/memory.limit_in_bytes", "400")];
    assert_eq!(limit(groups, &version_1("/"), &files), Some(400));
    assert_eq!(limit(groups, &version_1("/docker/app"), &files), Some(900));
}

#[test]
fn a_small_limit_leaves_room_for_threads_and_the_allocator() {
    let limit = MemoryLimit(Some(256 << 20));
    assert_eq!((limit.budget(), limit.worker_threads(), limit.blocking_threads()), (96 << 20, 4, 5));
    assert!(MemoryLimit(Some(0)).budget() > 0 && MemoryLimit(None).budget() <= 4 << 30);
}
