//! A replica that is about to leave hands its conversations over a few at a time.

use super::*;

const CONVERSATIONS: u64 = 240;
const REPLICAS: usize = 4;
/// Each conversation has one turn in a round.
const ROUND: Duration = Duration::from_secs(10);

/// The tokens that are computed again in each round after replica 0 begins to leave, over `rounds` of them.
fn recomputed(context: usize, rounds: u32) -> Vec<u32> {
    let facts = ReplicaFacts { cache_tokens: Some(4_000_000), ..ReplicaFacts::default() };
    let mut rig = Rig::with(REPLICAS, Limits::default(), facts);
    for replica in 0..REPLICAS {
        rig.teach(replica, ms(1));
    }
    let (mut homes, mut turns) = (BTreeMap::new(), 0);
    let mut round = |rig: &mut Rig| {
        turns += 1;
        let mut lost = 0;
        for conversation in 0..CONVERSATIONS {
            let mut job = rig.job(&[(1000, K / 2), (conversation, context + turns * 100)]);
            job.only = (turns == 1).then(|| rig.replicas[conversation as usize % REPLICAS]);
            let (replica, placement) = rig.visit(job);
            if homes.insert(conversation, replica).is_some_and(|home| home != replica) {
                lost += placement.prompt_tokens - placement.chosen.cached_tokens;
            }
            rig.pass(ROUND / CONVERSATIONS as u32);
        }
        lost
    };
    assert_eq!([(); 3].map(|()| round(&mut rig)), [0; 3], "conversations stay where they began");
    rig.scheduler.set_handover(rig.now, rig.replicas[0], Some(rig.now..rig.now + ROUND * rounds));
    let mut lost: Vec<_> = (0..rounds).map(|_| round(&mut rig)).collect();
    rig.scheduler.set_available(rig.now, rig.replicas[0], false);
    lost.push(round(&mut rig));
    lost
}

#[test]
fn recomputing_is_spread_over_the_handover_and_does_not_grow() {
    // The longer are followed as sessions, and the shorter are not.
    for context in [20 * K, 2 * K] {
        let at_once = recomputed(context, 0)[0];
        for (rounds, least_gain) in [(6, 3), (12, 5)] {
            let paced = recomputed(context, rounds);
            let (peak, total) = (*paced.iter().max().unwrap(), paced.iter().sum::<u32>());
            println!("{context} bytes over {rounds} rounds: peak {peak}, total {total}, at once {at_once}");
            assert!(peak * least_gain < at_once, "{paced:?} against {at_once}");
            assert!(total >= at_once && total < at_once + at_once / 10, "{paced:?} against {at_once}");
        }
    }
}

#[test]
fn new_conversations_go_elsewhere_unless_there_is_nowhere_else() {
    let mut rig = Rig::taught(2);
    for conversation in 1..3 {
        let job = Job { only: Some(rig.replicas[0]), ..rig.job(&[(100, 8 * K), (conversation, 4 * K)]) };
        rig.visit(job);
    }
    rig.scheduler.set_handover(rig.now, rig.replicas[0], Some(rig.now..rig.now + ms(60_000)));
    for job in [rig.job(&[(100, 8 * K), (3, 4 * K)]), rig.fresh(K), rig.fresh(20 * K)] {
        assert_eq!(rig.visit(job).0, 1);
    }
    rig.scheduler.set_available(rig.now, rig.replicas[1], false);
    let job = rig.fresh(K);
    assert_eq!(rig.visit(job).0, 0);
}
