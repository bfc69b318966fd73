//! When requests are sent.

use std::time::Duration;

use super::Request;

/// Requests that arrive together in a burst.
const BURST: usize = 16;

/// An open-loop arrival process: no request waits for an earlier answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Arrivals {
    /// Independent arrivals
    Poisson,
    /// Groups of 16 at once, the groups arriving independently
    Burst,
    /// Independent arrivals whose rate climbs from zero to twice the mean
    Ramp,
    /// A trace's own rhythm, stretched or squeezed
    Recorded,
}

impl Arrivals {
    /// Gives the requests, in their order, arrival times whose mean is exactly `rate` a second.
    pub fn apply(self, requests: &mut [Request], rate: f64, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed ^ 0xa771_7a15);
        let mut now = 0.0;
        let mut next = |(index, request): (usize, &Request)| {
            match self {
                Self::Recorded => now = request.arrival.as_secs_f64(),
                Self::Burst if index % BURST != 0 => {}
                _ => now -= (1.0 - random.f64()).ln(),
            }
            now
        };
        let times: Vec<f64> = requests.iter().enumerate().map(&mut next).collect();
        let (first, last) = (times.first().copied().unwrap_or(0.0), times.last().copied().unwrap_or(0.0));
        let count = requests.len() as f64;
        for (index, (request, time)) in requests.iter_mut().zip(times).enumerate() {
            let progress = match self {
                // A trace with a single timestamp has no rhythm to keep.
                Self::Recorded if last <= first => index as f64 / count,
                _ if last <= first => 0.0,
                Self::Ramp => ((time - first) / (last - first)).sqrt(),
                _ => (time - first) / (last - first),
            };
            request.arrival = Duration::try_from_secs_f64(progress * count / rate).unwrap_or_default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Builtin;
    use super::*;

    fn times(arrivals: Arrivals) -> Vec<f64> {
        let mut requests = Builtin::Unique.requests(1600, 1);
        arrivals.apply(&mut requests, 16.0, 1);
        requests.iter().map(|request| request.arrival.as_secs_f64()).collect()
    }

    #[test]
    fn every_process_keeps_the_mean_rate_and_the_order() {
        for arrivals in [Arrivals::Poisson, Arrivals::Burst, Arrivals::Ramp, Arrivals::Recorded] {
            let times = times(arrivals);
            assert!(times.is_sorted());
            assert!((times[1599] - 100.0).abs() < 0.1, "{arrivals:?}");
        }
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let times = times(Arrivals::Poisson);
        let long = times.windows(2).filter(|pair| pair[1] - pair[0] > 1.0 / 16.0).count();
        assert!((530..650).contains(&long), "1/e of the gaps should exceed the mean, not {long} of 1599");
    }

    #[test]
    fn bursts_arrive_together() {
        let mut times = times(Arrivals::Burst);
        times.dedup();
        assert_eq!(times.len(), 100);
    }

    #[test]
    fn a_ramp_sends_a_quarter_in_its_first_half() {
        let early = times(Arrivals::Ramp).iter().filter(|time| **time < 50.0).count();
        assert!((340..460).contains(&early), "{early}");
    }
}
