name: Agent report
description: How doneguard behaves with an agent, well or badly, or an agent that it should know
labels: [agent]
body:
  - type: input
    id: agent
    attributes:
      label: The agent, its version, and whether it ran interactively
    validations:
      required: true
  - type: checkboxes
    id: seen
    attributes:
      label: What did you see?
      options:
        - label: "`doneguard doctor` says that the hook fired"
        - label: The agent was sent back with the errors
        - label: It was let go after the fix
        - label: I saw doneguard's note
  - type: textarea
    id: details
    attributes:
      label: What happened?
      description: For a new agent, link to the documentation of its hooks.
    validations:
      required: true
  - type: textarea
    id: payload
    attributes:
      label: The stop hook's payload
      description: A hook with the command `cat > payload.json` saves one. Take out anything private.
      render: json
