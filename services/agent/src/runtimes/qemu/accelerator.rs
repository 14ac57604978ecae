//! What runs a machine's instructions: KVM, or an emulator if the operator has asked for that.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{anyhow, bail};
use sandfleet_events::{Digest, excerpt};

const VARIABLE: &str = "SANDFLEET_QEMU_ACCEL";
const KVM: &str = "/dev/kvm";
const EMULATION_HINT: &str =
    "For tests only, SANDFLEET_QEMU_ACCEL=tcg emulates machines, which is slow and no security boundary";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Accelerator {
    Kvm,
    Tcg,
}

/// Whether the operator has named one.
pub(crate) fn is_chosen() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|word| !word.is_empty())
}

impl Accelerator {
    pub fn chosen() -> anyhow::Result<Self> {
        Self::parse(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    fn parse(word: &str) -> anyhow::Result<Self> {
        match word.trim().to_ascii_lowercase().as_str() {
            "" | "kvm" => Ok(Self::Kvm),
            "tcg" => Ok(Self::Tcg),
            _ => bail!("{VARIABLE} is {}: write kvm, or tcg for emulation", excerpt(word)),
        }
    }

    /// The number of the device that QEMU must have. An error says why it cannot be used.
    pub fn device(self) -> anyhow::Result<Option<u64>> {
        if self == Self::Tcg {
            return Ok(None);
        }
        let opened = File::options().read(true).write(true).open(KVM).and_then(|device| device.metadata());
        opened.map(|device| Some(device.rdev())).map_err(|error| {
            anyhow!(
                "the driver qemu needs KVM, and cannot open {KVM}: {error}. Use bare metal or turn on nested \
                 virtualization, and give the agent that device. {EMULATION_HINT}"
            )
        })
    }

    pub fn arguments(self) -> [&'static str; 4] {
        match self {
            // A sandbox gets neither machines of its own nor the CPU's counters, which are large parts of KVM.
            Self::Kvm => ["-accel", "kvm", "-cpu", "host,migratable=on,vmx=off,svm=off,pmu=off"],
            Self::Tcg => ["-accel", "tcg,tb-size=64", "-cpu", "max,la57=off"],
        }
    }

    /// For the kernel's command line. An emulated CPU has no side channels to close.
    pub fn kernel_options(self) -> String {
        match self {
            Self::Kvm => String::new(),
            Self::Tcg => format!("mitigations=off {}", super::kernel::emulated_clock_option()),
        }
    }

    pub fn boot_timeout(self) -> Duration {
        match self {
            Self::Kvm => Duration::from_secs(30),
            Self::Tcg => Duration::from_mins(5),
        }
    }

    /// For a kernel that has not come up.
    pub fn explain_failed_boot(self) -> String {
        match self {
            Self::Kvm => format!(
                "a machine does not boot under KVM, which may not work on a host that is itself virtual. {EMULATION_HINT}"
            ),
            Self::Tcg => "an emulated machine does not boot".to_owned(),
        }
    }

    /// A machine moves only between hosts that have the same. Under KVM its kernel has set itself up for one model of CPU.
    pub fn platform(self) -> anyhow::Result<String> {
        Ok(match self {
            Self::Kvm => {
                let model = cpu_model(&fs::read_to_string("/proc/cpuinfo")?);
                format!("kvm-{:.16}", Digest::of(&[model.as_bytes()]))
            }
            Self::Tcg => "tcg".to_owned(),
        })
    }
}

fn cpu_model(cpuinfo: &str) -> String {
    let fields = cpuinfo.lines().map_while(|line| line.split_once(':'));
    let wanted = fields.filter(|(name, _)| ["vendor_id", "cpu family", "model"].contains(&name.trim()));
    wanted.map(|(_, value)| value).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_word_chooses_emulation() {
        let parse = |word| Accelerator::parse(word).ok();
        assert_eq!(["", "kvm"].map(parse), [Some(Accelerator::Kvm); 2]);
        assert_eq!(["tcg", "TCG\r"].map(parse), [Some(Accelerator::Tcg); 2]);
        assert_eq!(["kvm:tcg", "auto", "1"].map(parse), [None; 3]);
    }

    #[test]
    fn a_cpu_is_known_by_its_model_and_not_by_its_speed_or_its_neighbours() {
        let cpu =
            "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\nmodel name\t: X\ncpu MHz\t: 800\n\n";
        assert_eq!(cpu_model(&cpu.repeat(2)), " GenuineIntel 6 143");
    }
}
