//! Hints that have the processor load memory while it does other work.

const LINE: usize = 64;

/// Where something lies that is about to be read. It is only ever a hint, so it may dangle.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Upcoming(usize);

impl<T: ?Sized> From<&T> for Upcoming {
    #[inline(always)]
    fn from(value: &T) -> Self {
        Self(std::ptr::from_ref(value).addr())
    }
}

impl Upcoming {
    /// So many bytes further on.
    #[inline(always)]
    pub fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// Asks for so many bytes.
    #[inline(always)]
    pub fn prefetch(self, bytes: usize) {
        for line in 0..bytes.div_ceil(LINE) {
            let _address = std::ptr::without_provenance::<i8>(self.at(line * LINE).0);
            #[cfg(target_arch = "x86_64")]
            // SAFETY: every x86-64 has this instruction, which changes nothing and cannot fault.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address);
            }
        }
    }
}
