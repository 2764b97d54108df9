//! Sizes, times and shares as people write them.

use std::time::Duration;

use crate::{Error, Result, message::spelling::option};

/// Reads `500GiB`, `1.5TB` or a number of bytes.
pub fn parse_size(text: &str) -> Result<u64> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.0).map_err(|_| {
        Error::invalid(format_args!("\"{text}\" is not a size; write one like 500GiB or 1.5TB"))
    })
}

/// Reads `250ms`, `1.5s` or `2m`.
pub fn parse_time(text: &str) -> Result<Duration> {
    humantime::parse_duration(text.trim()).map_err(|_| {
        Error::invalid(format_args!(
            "\"{text}\" is not a time; write one with its unit, like 250ms or 30s"
        ))
    })
}

/// Reads `0.01%` or `0.0001`.
pub fn parse_share(text: &str) -> Result<f64> {
    let number = |text: &str| text.trim().parse::<f64>().ok();
    let share = text
        .trim()
        .strip_suffix('%')
        .map_or_else(|| number(text), |percent| Some(number(percent)? / 100.0));
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or_else(|| {
        Error::invalid(format_args!(
            "\"{text}\" is not a share from 0% to 100%; write one like 0.01% or 0.0001"
        ))
    })
}

pub(crate) fn check_share(keyword: &'static str, share: f64) -> Result<f64> {
    if (0.0..=1.0).contains(&share) {
        return Ok(share);
    }
    Err(Error::invalid(format_args!(
        "{} must be a share from 0 to 1, not {share}; 5% is 0.05",
        option(keyword)
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_as_written() {
        assert_eq!(
            ["500GiB", "1.5TB", "0", " 64 mib"].map(|t| parse_size(t).unwrap()),
            [500 << 30, 1_500_000_000_000, 0, 64 << 20]
        );
        assert_eq!(
            ["250ms", "1.5s", "0"].map(|t| parse_time(t).unwrap().as_millis()),
            [250, 1500, 0]
        );
        assert_eq!(
            ["0.01%", "0.0001", "100 %"].map(|t| parse_share(t).unwrap()),
            [0.0001, 0.0001, 1.0]
        );
    }

    #[test]
    fn nonsense_is_refused() {
        assert!(
            ["", "-1", "lots", "5 parsecs"]
                .iter()
                .all(|t| parse_size(t).is_err() && parse_time(t).is_err())
        );
        assert!(["101%", "5", "-1%", "nan", "%"].iter().all(|t| parse_share(t).is_err()));
    }
}
