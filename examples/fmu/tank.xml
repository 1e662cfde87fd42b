<?xml version="1.0" encoding="UTF-8"?>
<fmiModelDescription fmiVersion="2.0" modelName="Tank" guid="rollmq-tank-1">
  <CoSimulation modelIdentifier="tank" canHandleVariableCommunicationStepSize="true"/>
  <DefaultExperiment startTime="0" stopTime="50" stepSize="1"/>
  <ModelVariables>
    <ScalarVariable name="pump" valueReference="0" causality="input" description="The share of full power">
      <Real start="0" min="0" max="1"/>
    </ScalarVariable>
    <ScalarVariable name="level" valueReference="1" causality="output" initial="exact" description="In metres">
      <Real start="0.5" min="0"/>
    </ScalarVariable>
    <ScalarVariable name="target" valueReference="2" causality="parameter" variability="fixed">
      <Real start="1" min="0"/>
    </ScalarVariable>
    <ScalarVariable name="leak" valueReference="3" causality="parameter" variability="fixed">
      <Real start="0.1" min="0"/>
    </ScalarVariable>
  </ModelVariables>
  <ModelStructure>
    <Outputs>
      <Unknown index="2"/>
    </Outputs>
  </ModelStructure>
</fmiModelDescription>
