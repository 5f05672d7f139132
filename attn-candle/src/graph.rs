//! Joining results that have been computed already to candle's graph.
//!
//! An operation of candle's has one result and at most three inputs. One with more is made of several, which are
//! linked by tokens: scalars that only put them in order. The gradients themselves pass through a [`Mailbox`].

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Error, Layout, Result, Shape,
    Tensor,
};

use crate::memory::{Output, cuda_device};

/// From a result and its gradient to the gradient of each input.
type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Vec<Tensor>> + Send + Sync>;

/// Makes `result` depend on `inputs`, of which there is at least one.
pub(crate) fn join(
    mut inputs: &[Tensor],
    result: Output,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    while let [rest @ .., last] = inputs
        && !(rest.is_empty() || last.track_op())
    {
        inputs = rest;
    }
    link(inputs, result, Box::new(backward))
}

/// As [`join`], for an output and its log-sum-exp. `backward` runs once, when the gradients of both are known. The
/// loss need not depend on both.
pub(crate) fn join_with_lse(
    inputs: &[Tensor],
    [out, lse]: [Output; 2],
    backward: impl Fn(&[Tensor; 2], &Tensor, Option<&Tensor>) -> Result<Vec<Tensor>>
    + Send
    + Sync
    + 'static,
) -> Result<(Tensor, Tensor)> {
    let mailboxes: [Mailbox; 2] = Default::default();
    let saved: Arc<OnceLock<[Tensor; 2]>> = Arc::default();
    let (own_mailboxes, own_saved) = (mailboxes.clone(), saved.clone());
    let token = join(inputs, token_beside(&inputs[0])?, move |_, _| {
        let results = own_saved.get().expect("the token is reached only through them");
        let [d_out, d_lse] = own_mailboxes.each_ref().map(|mailbox| mailbox.take().pop());
        let d_out = d_out.map_or_else(|| results[0].zeros_like(), Ok)?;
        backward(results, &d_out, d_lse.as_ref())
    })?;
    let from_token = |result, mailbox: &Mailbox| {
        let (mailbox, zero) = (mailbox.clone(), token.detach());
        join(std::slice::from_ref(&token), result, move |_, gradient| {
            mailbox.put(vec![gradient.clone()]);
            Ok(vec![zero.clone()])
        })
    };
    let (out, lse) = (from_token(out, &mailboxes[0])?, from_token(lse, &mailboxes[1])?);
    // Detached, or the graph would own itself.
    saved.get_or_init(|| [out.detach(), lse.detach()]);
    Ok((out, lse))
}

fn link(inputs: &[Tensor], result: Output, backward: Backward) -> Result<Tensor> {
    match inputs {
        [first] => first.apply_op1(Node::new(result, backward)),
        [first, second] => first.apply_op2(second, Node::new(result, backward)),
        [first, second, third] => first.apply_op3(second, third, Node::new(result, backward)),
        // Three inputs lead to a token, and that and the rest to the result. The later operation computes every
        // gradient, and leaves three for the earlier.
        _ => {
            let ((three, rest), mailbox) = (inputs.split_at(3), Mailbox::default());
            let taken = mailbox.clone();
            let token =
                link(three, token_beside(&three[0])?, Box::new(move |_, _| Ok(taken.take())))?;
            let (zero, is_awaited) = (token.detach(), token.track_op());
            let backward = move |result: &Tensor, d_result: &Tensor| {
                let mut gradients = backward(result, d_result)?;
                let of_three = gradients.splice(..3, [zero.clone()]).collect();
                if is_awaited {
                    mailbox.put(of_three);
                }
                Ok(gradients)
            };
            link(&[&[token], rest].concat(), result, Box::new(backward))
        }
    }
}

fn token_beside(tensor: &Tensor) -> Result<Output> {
    Output::new(cuda_device("an input", tensor.device())?, &[], DType::F32, false)
}

/// Gradients that one operation leaves for another. Several threads may go back through one graph at once.
#[derive(Clone, Default)]
struct Mailbox(Arc<Mutex<HashMap<ThreadId, Vec<Tensor>>>>);

impl Mailbox {
    fn put(&self, gradients: Vec<Tensor>) {
        lock(&self.0).insert(thread::current().id(), gradients);
    }

    fn take(&self) -> Vec<Tensor> {
        lock(&self.0).remove(&thread::current().id()).unwrap_or_default()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An operation whose result has been computed already.
struct Node {
    result: Mutex<Option<(CudaStorage, Shape)>>,
    backward: Backward,
}

impl Node {
    fn new(result: Output, backward: Backward) -> Self {
        Self { result: Mutex::new(Some(result.into_storage())), backward }
    }

    fn result(&self) -> Result<(CudaStorage, Shape)> {
        lock(&self.result).take().ok_or_else(|| Error::msg("attn's operation was applied twice"))
    }
}

macro_rules! operations {
    ($($operation:ident($($input:ident),+) -> $gradients:ty;)+) => {$(
        impl $operation for Node {
            fn name(&self) -> &'static str {
                "attn"
            }

            #[allow(unused_variables)]
            fn cpu_fwd(&self, $($input: &CpuStorage, _: &Layout),+) -> Result<(CpuStorage, Shape)> {
                Err(Error::msg("attn runs on CUDA devices alone"))
            }

            #[allow(unused_variables)]
            fn cuda_fwd(&self, $($input: &CudaStorage, _: &Layout),+) -> Result<(CudaStorage, Shape)> {
                self.result()
            }

            fn bwd(&self, $($input: &Tensor,)+ result: &Tensor, d_result: &Tensor) -> Result<$gradients> {
                let mut gradients = (self.backward)(result, d_result)?.into_iter();
                $(let $input = gradients.next().filter(|_| $input.track_op());)+
                Ok(($($input),+))
            }
        }
    )+};
}
operations! {
    CustomOp1(first) -> Option<Tensor>;
    CustomOp2(first, second) -> (Option<Tensor>, Option<Tensor>);
    CustomOp3(first, second, third) -> (Option<Tensor>, Option<Tensor>, Option<Tensor>);
}
