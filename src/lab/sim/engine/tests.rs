use super::*;

const ZERO: Duration = Duration::ZERO;

/// Prompts of one `family` are prefixes of each other.
fn request(id: u64, family: u64, prompt_tokens: u32, output_tokens: u32) -> Request {
    let blocks = (0..u64::from(prompt_tokens / 16)).map(|block| family << 32 | block).collect();
    Request { id, blocks, prompt_tokens, output_tokens, role: Role::Whole }
}

fn drain(engine: &mut Engine) -> Vec<Token> {
    let mut tokens = Vec::new();
    engine.advance(Duration::MAX, |token| tokens.push(token));
    assert_eq!(engine.load(), Load::default());
    tokens
}

fn first(tokens: &[Token], id: u64) -> First {
    tokens.iter().filter(|token| token.id == id).find_map(|token| token.first).unwrap()
}

fn serve(engine: &mut Engine, request: Request) -> First {
    let id = request.id;
    engine.submit(ZERO, request).unwrap();
    first(&drain(engine), id)
}

#[track_caller]
fn assert_near(actual: Duration, seconds: f64) {
    assert!((actual.as_secs_f64() - seconds).abs() < 1e-7, "{actual:?} is not {seconds} s");
}

#[test]
fn a_lone_request_follows_the_cost_model() {
    let mut engine = Engine::new(Spec::default());
    engine.submit(ZERO, request(1, 1, 5000, 2)).unwrap();
    let tokens = drain(&mut engine);
    let prefill = 3.0 * 6e-3 + (0..5000).map(|at| 28e-6 + 0.9e-9 * f64::from(at)).sum::<f64>();
    assert_near(tokens[0].at, prefill);
    assert_near(Spec::default().cold_prefill(5000), prefill);
    assert_near(tokens[1].at - tokens[0].at, 6e-3 + 28e-6 + 21e-9 * 5001.0);
    assert_eq!(tokens.iter().map(|token| token.last).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn a_cached_prefix_is_reused_except_for_the_last_token() {
    let mut engine = Engine::new(Spec::default());
    assert_eq!(serve(&mut engine, request(1, 1, 1600, 1)).cached_tokens, 0);
    assert_eq!(serve(&mut engine, request(2, 1, 1600, 1)).cached_tokens, 1584);
    assert_eq!(serve(&mut engine, request(3, 1, 3200, 1)).cached_tokens, 1600);
    assert_eq!(serve(&mut engine, request(4, 2, 3200, 1)).cached_tokens, 0);
}

#[test]
fn eviction_takes_the_tail_of_the_oldest_prompt() {
    let mut engine = Engine::new(Spec { cache_tokens: 25 * 16, ..Spec::default() });
    for family in 1..=3 {
        serve(&mut engine, request(family, family, 160, 1));
    }
    assert_eq!(serve(&mut engine, request(4, 1, 160, 1)).cached_tokens, 80);
    assert_eq!(serve(&mut engine, request(5, 3, 160, 1)).cached_tokens, 144);
}

#[test]
fn a_short_prompt_waits_behind_a_long_one() {
    let mut engine = Engine::new(Spec::default());
    engine.submit(ZERO, request(1, 1, 4096, 1)).unwrap();
    engine.submit(ZERO, request(2, 2, 16, 1)).unwrap();
    let tokens = drain(&mut engine);
    assert_eq!(first(&tokens, 2).queued, first(&tokens, 1).prefill);
}

#[test]
fn sequences_beyond_the_limit_wait_until_one_is_aborted() {
    let mut engine = Engine::new(Spec { max_sequences: 2, ..Spec::default() });
    for id in 1..=4 {
        engine.submit(ZERO, request(id, id, 16, 1000)).unwrap();
    }
    let now = Duration::from_secs(1);
    engine.advance(now, |token| assert!(token.id <= 2));
    assert_eq!((engine.load().running, engine.load().waiting), (2, 2));
    assert!(engine.abort(now, 1) && engine.abort(now, 3) && !engine.abort(now, 1));
    let tokens = drain(&mut engine);
    assert!(tokens.iter().all(|token| token.id % 2 == 0));
    assert_eq!(first(&tokens, 4).queued.as_secs(), 1);
}

#[test]
fn the_newest_sequence_is_preempted_and_still_finishes() {
    let mut engine = Engine::new(Spec { cache_tokens: 640, ..Spec::default() });
    engine.submit(ZERO, request(1, 1, 160, 400)).unwrap();
    engine.submit(ZERO, request(2, 2, 160, 400)).unwrap();
    let tokens = drain(&mut engine);
    assert_eq!(engine.totals().preemptions, 1);
    assert_eq!(tokens.len(), 800);
    assert_eq!(tokens.iter().filter(|token| token.last).map(|token| token.id).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(engine.submit(ZERO, request(3, 3, 600, 41)), Err(TooLong));
}

#[test]
fn a_decode_request_pays_for_transfer_instead_of_prefill() {
    let mut engine = Engine::new(Spec::default());
    engine.submit(ZERO, Request { role: Role::Prefill, ..request(1, 1, 4000, 50) }).unwrap();
    assert_eq!(drain(&mut engine).len(), 1);
    let fetched = serve(&mut engine, Request { role: Role::Decode, ..request(2, 1, 10_000, 50) });
    assert_near(fetched.prefill, 2e-3 + 6000.0 * 1.2e-6 + 6e-3 + 28e-6 + 21e-9 * 10_000.0);
}

#[test]
fn a_step_with_any_prefill_has_its_own_base() {
    let mut engine = Engine::new(Profile::Moe.spec());
    engine.submit(ZERO, request(1, 1, 1, 2)).unwrap();
    let tokens = drain(&mut engine);
    assert_near(tokens[0].at, 40e-3 + 40e-6);
    assert_near(Profile::Moe.spec().cold_prefill(1), 40e-3 + 40e-6);
    assert_near(tokens[1].at - tokens[0].at, 15.6e-3 + 176e-6 + 14e-9 * 2.0);
}

#[test]
fn a_large_mixture_decodes_concavely_and_has_a_floor_under_large_steps() {
    let spec = Profile::DeepseekV4B300.spec();
    let token_gap = |batch: u64| {
        let mut engine = Engine::new(spec);
        for id in 0..batch {
            engine.submit(ZERO, request(id, id, 16, 2)).unwrap();
        }
        let tokens = drain(&mut engine);
        tokens[tokens.len() - 1].at - tokens[0].at
    };
    assert!(token_gap(9) - token_gap(1) > (token_gap(33) - token_gap(25)) * 3);

    let first_token = |prompt_tokens| serve(&mut Engine::new(spec), request(1, 1, prompt_tokens, 1)).prefill;
    assert!(first_token(512) * 3 < first_token(513) * 2);
    assert_eq!(first_token(513), first_token(2000));
    assert_near(first_token(9000), spec.cold_prefill(9000).as_secs_f64());
}

#[test]
fn a_refused_claim_succeeds_as_soon_as_it_fits() {
    let prefix = [1, 2, 3, 4];
    let mut cache = BlockCache::new(8, 0);
    let [mut running, mut sharing, mut other] = std::array::from_fn(|_| Holding::default());
    assert!(cache.claim(&mut running, &prefix, 6).is_some());
    for computed in 0..=4 {
        cache.publish(&mut running, &prefix[..computed]);
        assert_eq!(cache.claim(&mut sharing, &prefix, 6).is_some(), computed == 4);
    }
    assert!(cache.claim(&mut other, &[], 2).is_none());
    cache.release(&mut sharing);
    assert!(cache.claim(&mut other, &[], 2).is_some());
}

#[test]
fn with_prefill_first_a_stream_stands_still_during_a_prefill() {
    let tokens_meanwhile = |prefill_first| {
        let mut engine = Engine::new(Spec { prefill_first, ..Spec::default() });
        engine.submit(ZERO, request(1, 1, 16, 100)).unwrap();
        engine.submit(Duration::from_millis(1), request(2, 2, 5 * 2048, 1)).unwrap();
        let tokens = drain(&mut engine);
        assert_eq!(tokens.len(), 101);
        tokens.iter().take_while(|token| token.id == 1).count() - 1
    };
    assert_eq!((tokens_meanwhile(false), tokens_meanwhile(true)), (5, 0));
}

#[test]
fn evicted_blocks_come_back_from_the_host_until_it_forgets_them() {
    let mut engine = Engine::new(Spec { cache_tokens: 11 * 16, host_tokens: 20 * 16, ..Spec::default() });
    for family in 1..=4 {
        serve(&mut engine, request(family, family, 161, 1));
    }
    let back = serve(&mut engine, request(5, 2, 161, 1));
    assert_eq!(back.cached_tokens, 160);
    assert_near(back.prefill, 6e-3 + 160.0 * 2e-6 + 28e-6 + 160.0 * 0.9e-9);
    assert_near(serve(&mut engine, request(6, 2, 161, 1)).prefill, 6e-3 + 28e-6 + 160.0 * 0.9e-9);
    assert_eq!(serve(&mut engine, request(7, 1, 161, 1)).cached_tokens, 0);
}

#[test]
fn an_answer_is_cached_only_on_request() {
    let next_turn = |cache_output| {
        let mut engine = Engine::new(Spec { cache_output, ..Spec::default() });
        serve(&mut engine, Request { prompt_tokens: 160, ..request(1, 1, 1600, 160) });
        serve(&mut engine, request(2, 1, 1600, 1)).cached_tokens
    };
    // The answer's last token has no KV, so the block that it ends is not cached.
    assert_eq!((next_turn(false), next_turn(true)), (160, 304));
}

#[test]
fn a_late_caller_sees_the_same_tokens_and_no_memory_leaks() {
    let run = |punctual: bool| {
        let mut random = fastrand::Rng::with_seed(7);
        let mut engine = Engine::new(Spec { cache_tokens: 4000, chunk_tokens: 256, ..Spec::default() });
        let mut now = ZERO;
        let mut tokens = Vec::new();
        let mut expected = 0;
        for id in 0..300 {
            now += Duration::from_micros(random.u64(1..400_000));
            if punctual {
                engine.advance(now, |token| tokens.push(token));
            }
            let role = [Role::Whole, Role::Decode][random.usize(..2)];
            let request = request(id, random.u64(..9), random.u32(1..2000), random.u32(1..300));
            expected += request.output_tokens as usize;
            engine.submit(now, Request { role, ..request }).unwrap();
        }
        tokens.extend(drain(&mut engine));
        assert!(engine.totals().preemptions > 0);
        assert_eq!(tokens.len(), expected);
        tokens
    };
    assert!(run(true) == run(false));
}
