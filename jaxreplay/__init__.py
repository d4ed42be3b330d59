from jaxreplay._records import Step, Transition
