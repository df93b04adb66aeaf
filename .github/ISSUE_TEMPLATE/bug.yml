name: Bug
description: A false pass, a false block, a crash or a wait
labels: [bug]
body:
  - type: dropdown
    id: kind
    attributes:
      label: What went wrong?
      options:
        - Broken work passed
        - The agent was blamed for an old problem or for honest work
        - "`init` wrote a wrong line"
        - It crashed or was slow
        - Something else
    validations:
      required: true
  - type: textarea
    id: steps
    attributes:
      label: The change, what doneguard said, and what you expected
      description: A small diff or a public repository helps most. After an internal error, add the crash.log that it names.
    validations:
      required: true
  - type: textarea
    id: config
    attributes:
      label: .doneguard.conf
      render: text
  - type: textarea
    id: doctor
    attributes:
      label: The output of `doneguard doctor`, and your operating system
      render: text
    validations:
      required: true
