//! `wgmma` and `setmaxnreg`. Each warp of a warpgroup computes 16 rows of the product.

use super::Result;
use super::instruction::{Inst, Source, UNKNOWN, immediate, together};
use super::tensor_core::{Accumulate, Stretch, Widen, product, shape};
use super::types::Type;
use crate::machine::{Action, Fault, FaultKind, Members, Reg, Step};
use crate::ptx::Operand;
use crate::tensor_map::swizzled;

type Checked<T> = std::result::Result<T, Fault>;

/// Where an operand lies in shared memory. It is made of core matrices: 8 rows of 16 bytes.
#[derive(Clone, Copy)]
struct Descriptor {
    start: u64,
    leading: u64,
    stride: u64,
    /// The bytes in a swizzled row; 16 without a swizzle.
    width: u64,
    /// Whether rows in memory run along m or n, and not along k.
    transposed: bool,
}

impl Descriptor {
    fn read(step: &Step, source: &Source, transposed: bool) -> Checked<Self> {
        let values = source.read(step);
        let bits = values[0];
        let width = [16, 128, 64, 32][(bits >> 62) as usize];
        if values.iter().any(|&other| other != bits) {
            return Err(FaultKind::Misuse.at(0, "the lanes give different descriptors"));
        } else if width > 16 && bits >> 49 & 7 != 0 {
            return Err(FaultKind::Misuse
                .at(0, "the simulator has no swizzled descriptors with a base offset"));
        }
        let bytes = |shift: u32| (bits >> shift & 0x3fff) << 4;
        Ok(Self { start: bytes(0), leading: bytes(16), stride: bytes(32), width, transposed })
    }

    /// The address of 16 bytes: piece `piece` of the memory row `row`.
    fn address(self, row: u64, piece: u64) -> u64 {
        let Self { start, leading, stride, width, transposed } = self;
        // Without a swizzle, a transposed operand's two offsets trade roles.
        let (next_rows, next_columns) =
            if transposed && width == 16 { (leading, stride) } else { (stride, leading) };
        swizzled(
            start
                + row / 8 * next_rows
                + row % 8 * width
                + piece * 16 / width * next_columns
                + piece * 16 % width,
            width,
        )
    }

    /// Positions `first` to `first + 7` along m or n, for each of the `8 N` values of k.
    fn eight<const N: usize>(
        self,
        step: &mut Step,
        widen: &Widen,
        first: u64,
    ) -> Checked<[[[f32; 8]; N]; 8]> {
        let mut values = [[[0.0; 8]; N]; 8];
        for index in 0..16 {
            if self.transposed {
                let words = step.read_operand(self.address(index as u64, first / 8))?;
                let [even, odd] = [0, 1].map(|half| widen.element(&words, half));
                values.as_flattened_mut()[index] =
                    std::array::from_fn(|i| if i % 2 == 0 { even[i / 2] } else { odd[i / 2] });
            } else {
                let (position, piece) = (index / 2, index % 2);
                let words =
                    step.read_operand(self.address(first + position as u64, piece as u64))?;
                for i in 0..N {
                    widen
                        .element(&words, i)
                        .into_iter()
                        .enumerate()
                        .for_each(|(t, value)| values[4 * piece + t][i][position] = value);
                }
            }
        }
        Ok(values)
    }
}

enum Left {
    Registers(Vec<Reg>),
    Shared(Source),
}

struct Wgmma {
    results: Vec<Reg>,
    a: Left,
    b: Source,
    keeps: Reg,
    negates: bool,
    transposed: [bool; 2],
    widen: [Widen; 2],
    accumulate: Accumulate,
}

impl Wgmma {
    /// `N` elements fill a register.
    fn run<const N: usize>(&self, step: &mut Step) -> Checked<()> {
        let mut a: [Stretch<N>; 2] = [[[[0.0; 32]; N]; 2]; 2];
        match &self.a {
            Left::Registers(registers) => {
                step.start_product(&self.results, registers)?;
                for (r, i) in (0..4).flat_map(|r| (0..N).map(move |i| (r, i))) {
                    a[r / 2][r % 2][i] =
                        self.widen[0].element(step.registers.words(registers[r]), i);
                }
            }
            Left::Shared(source) => {
                step.start_product(&self.results, &[])?;
                let descriptor = Descriptor::read(step, source, self.transposed[0])?;
                for half in 0..2 {
                    let rows = descriptor.eight::<N>(
                        step,
                        &self.widen[0],
                        (step.warp % 4 * 16 + half * 8) as u64,
                    )?;
                    for (k, rows) in rows.as_flattened().iter().enumerate() {
                        rows.iter().enumerate().for_each(|(g, &value)| {
                            a[k / N / 4][half][k % N][4 * g + k / N % 4] = value
                        });
                    }
                }
            }
        }
        if self.negates {
            a.iter_mut().flatten().flatten().flatten().for_each(|value| *value = -*value);
        }

        let b = Descriptor::read(step, &self.b, self.transposed[1])?;
        let (keeps, packing) =
            (step.registers.words(self.keeps)[0] != 0, self.accumulate.packing());
        for (results, first) in self.results.chunks(4 / packing).zip((0..).step_by(8)) {
            let sums = product(&a, b.eight::<N>(step, &self.widen[1], first)?.as_flattened());
            for (&result, sums) in results.iter().zip(sums.chunks(packing)) {
                let total = self
                    .accumulate
                    .add(if keeps { step.registers.words(result) } else { &[0; 32] }, sums);
                step.registers.write_words(result, &total, u32::MAX);
            }
        }
        Ok(())
    }
}

fn whole_warp(
    inst: &mut Inst,
    f: impl Fn(&mut Step) -> Checked<()> + Send + Sync + 'static,
) -> Result<Action> {
    inst.require(&["sync"])?;
    inst.require(&["aligned"])?;
    Ok(together(Members::WholeWarp, f))
}

pub(super) fn wgmma(inst: &mut Inst) -> Result<Action> {
    inst.needs_specific_target("sm_90a", |sm| sm == 90)?;
    match inst.require(&["mma_async", "fence", "commit_group", "wait_group"])? {
        "mma_async" => multiply(inst),
        "wait_group" => {
            let left = immediate(&inst.exactly::<1>()?[0])? as usize;
            whole_warp(inst, move |step| step.wait_for_products(left))
        }
        verb => {
            let act: fn(&mut Step) = if verb == "fence" {
                |step| step.fence_products()
            } else {
                |step| step.commit_products()
            };
            whole_warp(inst, move |step| {
                act(step);
                Ok(())
            })
        }
    }
}

fn multiply(inst: &mut Inst) -> Result<Action> {
    let [m, n, k] = inst.take_with(shape).ok_or(UNKNOWN)?;
    let saturates = inst.take("satfinite");
    let [result, a_type, b_type] = [inst.take_type()?, inst.take_type()?, inst.take_type()?];
    if m != 64
        || !(8..=256).contains(&n)
        || n % 8 != 0
        || k * a_type.bits as usize != 256
        || a_type.bits != b_type.bits
        || a_type.bits < 8
        || result.bits < 16
    {
        return Err(format!("{UNKNOWN} with this shape and these types"));
    }
    let ([d, a, b, keeps], options) =
        inst.operands.split_first_chunk().ok_or("it has too few operands")?;
    let a = if matches!(a, Operand::Group(_)) {
        Left::Registers(inst.words(a, 4, Type::U32)?)
    } else {
        Left::Shared(inst.source(a, Type::U64)?)
    };
    // The signs of A and B, and then whether each operand in shared memory is transposed.
    let options: Vec<i64> = options
        .iter()
        .map(|option| if let Operand::Integer(value) = option { *value } else { i64::MAX })
        .collect();
    let (negates, transposed) = match (&options[..], &a, a_type.bits) {
        ([], ..) => (false, [0, 0]),
        (&[x @ (1 | -1), y @ (1 | -1)], ..) => (x != y, [0, 0]),
        (&[x @ (1 | -1), y @ (1 | -1), b @ 0..=1], Left::Registers(_), 16) => (x != y, [0, b]),
        (&[x @ (1 | -1), y @ (1 | -1), a @ 0..=1, b @ 0..=1], Left::Shared(_), 16) => {
            (x != y, [a, b])
        }
        _ => return Err("its scales or transposition flags are malformed".into()),
    };
    let accumulate = Accumulate { ty: result, saturates };
    let wgmma = Wgmma {
        results: inst.destinations(d, n / 2 / accumulate.packing())?,
        a,
        b: inst.source(b, Type::U64)?,
        keeps: inst.word(keeps, Type::PRED)?,
        negates,
        transposed: transposed.map(|flag| flag == 1),
        widen: [Widen::new(a_type)?, Widen::new(b_type)?],
        accumulate,
    };
    // Products may follow one another into the same accumulators without a wait.
    inst.writes.clear();
    let run = [Wgmma::run::<4>, Wgmma::run::<2>, Wgmma::run::<1>][(a_type.bits / 16) as usize];
    whole_warp(inst, move |step| run(&wgmma, step))
}

pub(super) fn set_registers(inst: &mut Inst) -> Result<Action> {
    inst.needs_specific_target("sm_90a, or a later one with a suffix", |sm| sm >= 90)?;
    let claims = inst.require(&["inc", "dec"])? == "inc";
    inst.require(&["u32"])?;
    match immediate(&inst.exactly::<1>()?[0])? {
        wanted @ 24..=256 if wanted % 8 == 0 => {
            whole_warp(inst, move |step| step.set_registers(wanted as u32, claims))
        }
        _ => Err("the count must be a multiple of 8 from 24 to 256".into()),
    }
}
