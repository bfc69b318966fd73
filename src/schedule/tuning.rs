//! Every number of the policy, with its reason. Bounds on memory and on work stand beside what they bound.
//!
//! A *unit* is the time that a worker takes to prefill about a thousand tokens, so a number in units
//! means the same on fast and slow hardware. Seconds are used only for what does not scale with the
//! hardware: timers, sockets, scrapes and people.

// Cache space

/// A turn is worth protecting once this share of the turns like it have been followed by another.
pub const LIVE_SHARE: f64 = 0.5;
/// It stays so down to this share, because a burst of turns that have just ended lowers the count.
pub const DEAD_SHARE: f64 = 0.35;
/// Those shares are taken over about this many turns, which is many times the number that pause at once.
pub const RETURNS_MEMORY: f64 = 256.0;
/// A prompt under this share of a cache is not followed as a session. It displaces next to nothing.
pub const SMALLEST_SESSION: f64 = 1.0 / 256.0;
/// A prompt leaves a replica that is handing over at once, unless that alone has more than this share of it.
pub const WORTH_HANDING_OVER: f64 = 0.1;
/// Holding begins when live sessions fill this share of a cache. Below it, other traffic is what evicts them.
pub const CROWDED: f64 = 0.4;
/// A prompt passes if it needs less than this share of the usual resident's space.
pub const LONG_PROMPT: f64 = 0.25;
/// A session that has lost more of its context than this must find space again. If it passed as warm,
/// it would evict as much of the next one's.
pub const TOLERATED_LOSS: f64 = 0.1;
/// A session may be displaced once it has been idle for this share of the time that refilling its whole
/// cache takes. Most sessions pause for less, so the cache turns over several times more slowly than that.
pub const LONG_IDLE: f64 = 0.5;
/// Each request that is running there adds this many cold prefills to that time, since a swap stalls it.
pub const STALLED_STREAM: f64 = 3.0;
/// That time shrinks as a held turn waits, with the square of its wait, and is nothing at this share of
/// the longest hold. Forcing turns in only at the end would bring them all in at once.
pub const LADDER: f64 = 0.9;
/// The longest hold, in cold prefills of the usual session. A session then spends some 3% of a worker
/// on coming back, and one that is quick to recompute is never held for minutes.
pub const LONGEST_HOLD: f64 = 32.0;
/// A limit of fewer cold prefills than this ends in a refusal, since letting all in so soon is the cliff.
pub const SHORTEST_HOLD: f64 = 6.0;
/// A hold ends this many cold prefills before its limit, besides its own, as others may be ahead of it.
pub const PREFILLS_AHEAD: f64 = 2.0;
/// A turn that is still held is refused at this share of its client's patience, so that the client hears why.
pub const PATIENCE: f64 = 0.95;
/// Seconds for which a refused or abandoned turn keeps its seniority: twice the latest `retry-after`.
pub const SENIORITY_LIFE: f64 = 120.0;
/// For each this many workers, one more released turn may be on its way to them at once.
pub const WORKERS_A_RELEASE: usize = 8;
/// Held turns are looked at this often in the time that the fleet takes for one cold prefill.
pub const HOLD_REVIEWS: f64 = 4.0;

// What a cache holds

/// An engine that reports no capacity is first taken to have a large one, so that affinity is not lost.
pub const UNKNOWN_CACHE_TOKENS: f64 = 2_000_000.0;
/// Prefixes are remembered to this many times the believed capacity. Each hit down there raises the belief.
pub const REMEMBERED_CAPACITIES: f64 = 4.0;
/// Engines cache whole blocks of their own, so a hit or a miss on less text than this proves nothing.
pub const TELLING_BYTES: f64 = 1024.0;
/// Nor does one on less than this share of a prefix, since tokens are not spread evenly over its bytes.
pub const TELLING_SHARE: f64 = 0.25;
/// The hits and misses that a capacity rests on: enough to outvote odd ones, and few enough to follow a change.
pub const EVIDENCE: usize = 64;
/// Depths are known to about a tenth, so those within this share of each other count as the same.
pub const EDGE: f64 = 0.9;
/// A hit near the believed end moves it out by this factor, until a miss brings it back.
pub const EDGE_PUSH: f64 = 1.01;
/// A hit outweighs this many misses that lie above it. A request may skip the cache, but cannot fake a hit.
pub const HIT_WEIGHT: f64 = 3.0;
/// Until it has had a hit, an engine is believed to miss only below this share of the depth that it reports.
pub const PLAUSIBLE_DEPTH: f64 = 0.5;
/// Misses bound a cache when the chance that all were stray is under this.
pub const CHANCE: f64 = 0.01;
/// The stray misses assumed before any is seen. It makes two misses enough on an engine that has shown none.
pub const STRAY_MISSES: f64 = 0.1;
/// A first token after this share of a cold prefill was a miss.
pub const TIMED_MISS: f64 = 0.75;
/// The best prefill rate that a hit is judged against rises by this factor with each sample, so one freak fades.
pub const BEST_RATE_CREEP: f64 = 1.02;
/// Timing tells them apart only if a miss takes this many times as long as a hit.
pub const TIMED_CONTRAST: f64 = 2.0;
/// A prefix's users are forgotten as it sinks to this share of the capacity, so only recent ones count.
pub const USES_DEPTH: f64 = 0.5;

// An engine's cap on sequences

/// One request that starts just as another ends may be chance, and this many are not.
pub const CAP_SIGNS: u32 = 3;
/// After this many jobs, one goes past the cap to see whether it is still there.
pub const CAP_RETEST: u32 = 16;
/// Slots that are kept for light tenants put that test off, but only until every slot has changed hands this often.
pub const CAP_OVERDUE_TURNS: u32 = 4;
/// Requests that wait while less than this share of KV memory is in use are not waiting for memory.
pub const CAP_MEMORY: f64 = 0.5;

// Order

/// A job ranks as if it had arrived later by this many times its prefill. Cheap work goes first, and
/// costly work is passed for a bounded time.
pub const AGEING: f64 = 12.0;
/// That time is at most this share of `max_wait`, which leaves the rest in which to be served.
pub const AGEING_LIMIT: f64 = 0.5;
/// It is also at most this many units. An agent whose first turn is passed for longer only stands idle.
pub const AGEING_UNITS: f64 = 1000.0;
/// In fair shares, an output token counts as this many prompt tokens, much as providers price it.
pub const OUTPUT_COST: f64 = 4.0;
/// A request counts as this many more, so that empty ones are not free.
pub const REQUEST_COST: f64 = 16.0;
/// A tenant that is using less than its share may save up for this many of its usual jobs.
pub const BURST: f64 = 16.0;
/// A body of this size takes as much of the default queue as a place in it does.
pub const PLACE_BYTES: f64 = 256.0 * 1024.0;
/// A refusal of a shorter prompt counts against a job for this many times the job's own prefill.
pub const RESERVE_RECALL: f64 = 3.0;
/// Refusals over which the length of such prompts is taken. Few, so that it follows the overload.
pub const RESERVE_MEMORY: f64 = 8.0;
/// The job then needs this many free workers, and this many more for each doubling of its work.
pub const RESERVE_BASE: f64 = 2.0;
pub const RESERVE_PER_DOUBLING: f64 = 3.0;
/// It never needs more than this share of them, or it would never run.
pub const RESERVE_MOST: f64 = 0.75;
/// Seconds for which new room is left to another gateway's better waiter: time for its event to come.
pub const PEER_YIELD: f64 = 0.08;

// Room for other tenants

/// Seconds for which a tenant counts as active after its last request. People come back within it.
pub const TENANT_ACTIVE_FOR: f64 = 60.0;
/// Seconds over which a tenant's prefill is measured. One long prompt then counts as about one worker.
pub const DEMAND_MEMORY: f64 = 10.0;
/// The largest tenant is heavy from this part of what the others leave. Beyond it, their bursts begin to wait.
pub const USABLE: f64 = 0.6;
/// The sequences that a worker with no known cap is presumed to run, until one has been seen to run more.
pub const PRESUMED_SEQUENCES: f64 = 8.0;
/// A tenant whose prompts are this many times as long as others' is heavy even inside its share.
pub const FAR_LONGER: f64 = 4.0;
/// It must also be this many times as far over as the lightest tenant of its class or a higher one.
pub const HEAVIER: f64 = 2.0;
/// Up to this many times its share of sequences, a tenant may only seem heavy because no cap is known.
pub const MODERATE_EXCESS: f64 = 3.0;
/// What is kept is this multiple of what the light tenants use, which covers their bursts.
pub const HEADROOM: f64 = 2.0;
/// It is at least this share of the slots, and at most this share of anything, even for a higher class.
pub const LEAST_KEPT: f64 = 0.125;
pub const MOST_KEPT: f64 = 0.75;
/// On a kept worker, a heavy tenant's prefill may take this share of the time that the light ones have to
/// spare, or this many units if they state no deadline.
pub const SLACK_LENT: f64 = 0.25;
pub const TOLERATED_UNITS: f64 = 8.0;
/// It may stall their streams for this many of their token gaps, which even a short answer can make up.
pub const STEPS_LENT: f64 = 1.0;
/// It may fill this share of that worker's memory. The light tenants' contexts and answers need the rest.
pub const KEPT_FILL: f64 = 0.3;
/// A tenant's first images may be of any size, so they count as this much prefill when its share is judged.
pub const UNSEEN_MEDIA_UNITS: f64 = 16.0;
/// No worker takes more from a heavy tenant while this many first tokens are awaited and one is overdue.
pub const STUCK_JOBS: u32 = 4;
/// On a worker that is not kept, a light tenant expects to be stalled by this many heavy prefills.
pub const HEAVY_STALL: f64 = 1.0;

// Refusal

/// The share of the predicted queue wait that a refusal may rest on. Some of the jobs ahead will leave
/// or be refused, and a job that is wrongly kept is only refused a little later.
pub const QUEUE_TRUST: f64 = 0.5;
/// While its tenant has others waiting, a job must have time for this multiple of its prediction and
/// this many units more, because its last step is shared with whatever is sent after it.
pub const CAUTION: f64 = 1.05;
pub const SLACK: f64 = 3.0;
/// When refusals times the seconds since the last dispatch reach this, one job goes as a probe.
pub const PROBE_AFTER: f64 = 20.0;
/// Seconds. A client that retries sooner only spins, and SDKs ignore a `retry-after` of over a minute.
pub const SOONEST_RETRY: f64 = 0.1;
pub const LATEST_RETRY: f64 = 60.0;

// Placement

/// Recomputing a prefix also delays everyone behind it and evicts other prefixes, so it is priced at this
/// many times its own time.
pub const RECOMPUTE: f64 = 8.0;
/// What is left of that price for a prefix that is a small part of its prompt.
pub const SECOND_COPY: f64 = 0.4;
/// A prefix that is this share of its prompt has the whole price, and is what the prompt is about.
pub const MAIN_PREFIX: f64 = 0.5;
/// A session's own context is this many times dearer again: the copy left behind evicts a neighbour.
pub const HOME: f64 = 4.0;
/// A fork from a shared prefix is a conversation of its own, not just another question, if its own text
/// is this share of the prefix.
pub const OWN_HISTORY: f64 = 0.125;
/// A prefix is shared once more than this many recent prompts have had it, and popular from this many.
pub const SHARED_USES: f64 = 1.5;
pub const POPULAR_USES: f64 = 3.0;
/// A popular prefix may give a worker this many jobs, or this multiple of the mean, before it spreads.
pub const CROWD_JOBS: f64 = 3.0;
pub const CROWD_RATIO: f64 = 1.5;
/// Units for each job on a worker, and for each thousand tokens of their prompts. Both slow every step.
pub const PER_JOB: f64 = 0.15;
pub const PER_CONTEXT: f64 = 0.005;
/// The surcharge on new text at the worker that has had the most of it, which keeps all caches in use.
pub const SPREAD: f64 = 0.5;
/// A prompt that is likely to begin a session pays this many times its prefill at a worker with twice the
/// mean load. It will stay for many turns, so where it begins matters more than how soon.
pub const BALANCE: f64 = 1.0;
/// Seconds over which new text is spread evenly. It only has to span many requests.
pub const WRITTEN_MEMORY: f64 = 60.0;
/// With no target stated, a pace this many times the pool's mean counts as too slow.
pub const PACE_SPREAD: f64 = 2.0;
/// A prediction this much too short should still be on time. It is about the median error.
pub const MARGIN: f64 = 1.1;
/// A blocked worker is expected to stay so for this share of the time that it has been.
pub const RECOVERY: f64 = 0.5;
/// An overdue first token counts against a worker up to this many times a short job's time, so that one
/// silent request does not close it.
pub const STALL_PRICE: f64 = 16.0;
/// A first token is overdue after this multiple of its prediction and this many units more, since its
/// last step may be filled up with later work.
pub const OVERDUE_AFTER: f64 = 1.5;
pub const OVERDUE_UNITS: f64 = 4.0;
/// Seconds for which a worker that turns work away is avoided: at first, and after doubling each time.
pub const FIRST_BACKOFF: f64 = 0.1;
pub const LONGEST_BACKOFF: f64 = 2.0;
/// Seconds after which an idle worker is given the benefit of the doubt about its speed.
pub const DOUBT_AFTER: f64 = 30.0;
/// A new worker has its full share after this many seconds or answers. By then it has compiled its kernels.
pub const WARM_UP_SECONDS: f64 = 30.0;
pub const WARM_UP_ANSWERS: f64 = 64.0;

// When a worker has room

/// Units of prefill kept ahead of an engine beyond its latency, so that it never idles. Anything more is
/// better off in the gateway, where it can be reordered, moved or refused.
pub const WINDOW: f64 = 1.0;
/// In seconds: timers and sockets are no finer than this.
pub const MIN_WINDOW: f64 = 0.01;
/// While the pool's speed is unknown, more windows than any engine takes in a step. While only the
/// worker's own is, about one step's worth.
pub const UNKNOWN_WINDOWS: f64 = 64.0;
pub const PRESUMED_WINDOWS: f64 = 8.0;
/// A waiter's choice of a busy worker stands for this many windows, in which little can change.
pub const PREFERENCE_WINDOWS: f64 = 2.0;
/// Seconds between passes while jobs wait, for changes that no event announces.
pub const SOONEST_REVIEW: f64 = 0.001;
pub const LATEST_REVIEW: f64 = 0.25;
/// Past this share of KV memory, growing answers soon make an engine preempt.
pub const MEMORY_FULL: f64 = 0.9;
/// Seconds for which a scrape is believed: three of its intervals.
pub const REPORT_LIFE: f64 = 3.0;

// Token pace

/// The gap is a mean over about this many tokens of each stream, which spans a few prefills.
pub const PACE_MEMORY: f64 = 12.0;
/// It is stale after this many gaps with no report, or a second if that is longer.
pub const PACE_LIFE: f64 = 20.0;
/// The guarded pace, as a share of the target. A short stream may see only the slow steps.
pub const GUARD: f64 = 0.8;
/// A target is guarded only if it allows this multiple of the pace with no prefill at all.
pub const REACHABLE: f64 = 1.5;
/// The guarded pace with no target: this multiple of the best, or this many units for each token if that
/// is more. Steps are efficient by then, so slowing streams further buys next to no throughput.
pub const CRAWL: f64 = 4.0;
pub const CRAWL_UNITS: f64 = 2.1;
/// With no target, a rest is at most this share of the prefill before it, and this many units. That
/// bounds the throughput that is given up for a pace which nobody asked for.
pub const REST: f64 = 0.5;
pub const REST_LIMIT: f64 = 100.0;
/// Streams may be ahead or behind by this many tokens. Credit would be spent on streams that never had it.
pub const PACE_CREDIT: f64 = 0.5;
pub const PACE_DEBT: f64 = 64.0;
/// So few streams cannot slow each other, so a slow pace with no prefill is just the engine's own.
pub const FEW_STREAMS: f64 = 4.0;

// Learning speeds

/// Seconds for a unit, until any is measured. It is faster than most engines, so ignorance refuses nothing.
pub const FIRST_UNIT: f64 = 0.01;
/// Until usage is reported: English text, and a short answer.
pub const FIRST_BYTES_PER_TOKEN: f64 = 4.0;
pub const FIRST_OUTPUT_TOKENS: f64 = 128.0;
/// An image, a sound or a stored conversation, until its tenant's usage shows better.
pub const FIRST_MEDIA_TOKENS: f64 = 512.0;
/// A new tenant's text is presumed no denser than this, whatever the others send.
pub const LEAST_PRESUMED_BYTES_PER_TOKEN: f64 = 3.0;
/// A sample is a surprise if it is off by this factor, which is a few times the usual error.
pub const SURPRISE: f64 = 1.5;
/// Where others have taught a worker, a refusal rests on at most this many times a tenant's own experience.
pub const OWN_EXPERIENCE: f64 = 2.0;
/// After this many turns of one size, a tenant's own say whether its sessions come back.
pub const OWN_TURNS: f64 = 4.0;
/// A worker's curve is trusted after this many samples, which is about one for each of its terms.
pub const TRUSTED_SAMPLES: u64 = 4;
/// A sample counts as at most this many times what was expected, so that one stall is not the rule.
pub const CLIP: f64 = 3.0;
/// Work that is done in under this share of its prediction was not all done: the engine has reordered it.
pub const IMPOSSIBLY_QUICK: f64 = 0.25;
/// A curve is believed up to this many times the longest prompt that it has seen.
pub const REACH: f64 = 4.0;
/// Seconds by which a first token may vary for no reason that a curve could show.
pub const TIMING_NOISE: f64 = 0.02;
/// Seconds of delay that a busy host or a network can add to anything.
pub const HOST_NOISE: f64 = 0.05;
/// Samples over which the curve's shape is fitted, which needs many lengths, and its scale, which needs few.
pub const SHAPE_MEMORY: f64 = 200.0;
pub const SCALE_MEMORY: f64 = 16.0;
/// After this many seconds with no sample, the next one outweighs the old scale.
pub const SCALE_SECONDS: f64 = 10.0;
/// Jobs over which a plain mean is taken, such as bytes per token. Its error is then under a fifth.
pub const USUAL_MEMORY: f64 = 32.0;
/// Jobs over which the hit rate that people see is taken.
pub const HIT_RATE_MEMORY: f64 = 100.0;
/// Whole responses teach speeds only after this many times their own length with no first token seen.
pub const BLIND_AFTER: f64 = 4.0;
/// A whole response shows the pace with no prefill if others' prefill took under this share of its time.
pub const QUIET_SHARE: f64 = 0.25;

// Replicas wanted

/// Samples of the load in the time that a replica takes to start, which is the time scale of all this.
pub const STARTUP_SAMPLES: usize = 150;
/// The present load is a mean over this many: enough to pass over a burst, and little delay beside a start-up.
pub const LOAD_SAMPLES: usize = 30;
/// Its trend is fitted to this many. Over less than two start-ups, noise would be carried too far ahead.
pub const TREND_SAMPLES: usize = 300;
/// A trend adds at most this share, since a step looks like a steep climb for a while.
pub const MOST_GROWTH: f64 = 0.5;
/// A replica is given up only if the others could take this multiple of the load, so that noise does not bring it back.
pub const FALL_MARGIN: f64 = 1.05;
/// The shares that should be in use: of the time for prefill, of the load at which streams just keep
/// their pace, of slots and KV memory, and of the caches. The rest is for bursts and uneven placement.
pub const PREFILL_FILL: f64 = 0.9;
pub const DECODE_FILL: f64 = 0.8;
pub const ROOM_FILL: f64 = 0.75;
pub const CACHE_FILL: f64 = 0.8;
/// Spare workers for each root of those that prefill keeps busy, if one prompt can use up another's time.
pub const SPARE_WORKERS: f64 = 2.0;
/// Demand is taken to be at most this multiple of what is served, since refused clients try again.
pub const MOST_UNSERVED: f64 = 3.0;
/// Seconds that people wait for a first token without minding. A longer wait is demand that is not met.
pub const LONG_WAIT: f64 = 2.0;
/// Seconds of pause through which a session's context is worth a place in a cache. Most tools end sooner.
pub const SESSION_PAUSE: f64 = 60.0;
/// The last replica is wanted for this many start-ups after the last request, so that one which a refused
/// request has asked for is there when the client comes back.
pub const IDLE_STARTUPS: f64 = 3.0;
