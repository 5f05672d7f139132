//! The plan: a verdict for every kernel that was asked for, on every architecture.

mod cell;
mod report;

use serde::{Deserialize, Serialize};

pub use cell::{Candidate, Cell, Outcome, Status};

use crate::rules::{Facts, Quantity, Refusal, Rule, judge, refusals_on_every_target};
use crate::text::distinct;
use crate::{Arch, ArchList, Family, Kernel, Key, Settings, Table, Value, Variants, Version};
use cell::Site;

/// What will be built and what will not. Sources, cubins, dispatch tables, Rust types and refusals
/// are all made from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The toolkit that compiles.
    pub toolkit: Version,
    /// The architectures that were kept, ascending.
    pub archs: Vec<Arch>,
    /// Those that were asked for and cannot be built.
    pub skipped: Vec<Skipped>,
    /// The names of all variants, including those that are for none of the architectures.
    pub variants: Vec<String>,
    /// The user's rules, some of which wait for dispatch.
    pub guards: Vec<Rule>,
    /// By variant, then kernel, then architecture.
    pub cells: Vec<Cell>,
}

/// An architecture for which nothing is built.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skipped {
    /// The entry of the list.
    pub arch: Arch,
    /// Why.
    pub refusals: Vec<Refusal>,
}

impl Plan {
    /// The most cells that a plan may have.
    pub(crate) const MAX_CELLS: usize = 10_000;

    /// Judges every cell. Fails only if there are too many, and then before listing any.
    pub fn new(wanted: &Variants, list: &ArchList, toolkit: Version) -> Result<Self, String> {
        let known = Facts::default().with_version(Quantity::Toolkit, toolkit);
        let (mut archs, mut skipped) = (Vec::new(), Vec::new());
        for (arch, named) in list.resolve(toolkit) {
            let mut facts = known;
            facts.target = Some(arch.target);
            match judge(&[], &facts) {
                Ok(_) => archs.push(arch),
                Err(refusals) => skipped.push((named, Skipped { arch, refusals })),
            }
        }
        // `All` means all that the toolkit has; if that is none, the reasons are worth showing.
        skipped.retain(|&(named, _)| named || archs.is_empty());

        let archs_of = |variant: &crate::Variant| -> Vec<Arch> {
            archs.iter().copied().filter(|arch| variant.is_for(arch.target.sm)).collect()
        };
        let count = (wanted.variants.iter())
            .map(|variant| variant.count().saturating_mul(archs_of(variant).len()))
            .fold(0, usize::saturating_add);
        if count > Self::MAX_CELLS {
            return Err(format!(
                "the variants make {count} cells (kernels times architectures), and the limit is \
                 10,000; lists multiply, so list only the values that the program uses"
            ));
        }

        let mut cells = Vec::with_capacity(count);
        for variant in &wanted.variants {
            let archs = archs_of(variant);
            if archs.is_empty() {
                continue;
            }
            let sites: Vec<Site> =
                archs.iter().map(|&arch| Site::new(arch, &archs, known, &wanted.guards)).collect();
            for config in variant.configs() {
                cells.extend(sites.iter().map(|site| site.plan(variant, config)));
            }
        }
        Ok(Self {
            toolkit,
            skipped: skipped.into_iter().map(|(_, skipped)| skipped).collect(),
            variants: wanted.variants.iter().map(|variant| variant.name.clone()).collect(),
            guards: wanted.guards.clone(),
            archs,
            cells,
        })
    }

    /// Every kernel to compile, once each.
    pub fn kernels(&self) -> Vec<Kernel> {
        let mut kernels: Vec<Kernel> = self.cells.iter().flat_map(Cell::kernels).copied().collect();
        kernels.sort();
        kernels.dedup();
        kernels
    }

    /// The refusals that a kernel with `settings` would meet if `variant` listed it, provided that it
    /// would meet some on every architecture. Advice to list it would then be false.
    pub fn would_refuse(&self, variant: &str, settings: Settings) -> Option<Vec<Refusal>> {
        let families = match settings.get(Key::Family) {
            Some(Value::Family(Family::Auto)) => Family::AUTOMATIC.into(),
            Some(Value::Family(family)) => vec![family],
            _ => {
                let cells = self.cells.iter().filter(|cell| cell.variant == variant);
                distinct(cells.flat_map(|cell| &cell.candidates).map(|one| one.config.family))
            }
        };
        let in_family = |arch: &Arch, family: Family| {
            let mut facts = Facts::default().with_version(Quantity::Toolkit, self.toolkit);
            facts.settings = settings;
            facts.settings.set(Key::Family, Value::Family(family));
            refusals_on_every_target(&self.guards, facts, arch.target)
        };
        let on_each_arch = self.archs.iter().map(|arch| {
            let in_each = families.iter().map(|&family| in_family(arch, family));
            in_each.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(Vec::len)
        });
        Some(distinct(on_each_arch.collect::<Option<Vec<_>>>()?.concat()))
            .filter(|all| !all.is_empty())
    }

    /// The dispatch table for those cells of `variant` that `keep` accepts.
    pub fn table(&self, variant: &str, keep: impl Fn(&Cell) -> bool) -> Table {
        let cells = self.cells.iter().filter(|cell| cell.variant == variant && keep(cell));
        Table {
            variant: variant.to_owned(),
            toolkit: self.toolkit,
            guards: self.guards.clone(),
            cells: cells.cloned().collect(),
        }
    }
}
